"""What only a run decides, and every step must leave in place."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from looptir.ir import visit
from looptir.ir.atomics import ATOMICS, atomic_call, fetched_from
from looptir.ir.expr import Buffer, Call, Load
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import WHILE, Assert, Print, Report, Stmt, Store, while_condition
from looptir.schedule.analysis.locate import Refusal
from looptir.schedule.analysis.nest_index import changed_nests


def require_kept(old: PrimFunc, new: PrimFunc) -> None:
    """Refuse a step that drops a fact or a report, or takes a `while` or an atomic apart."""
    # With no call for each parameter, a step's cost does not grow with their number.
    promised = [x for x in old.params if x.__class__ is Buffer and x.facts]
    if promised and promised != [x for x in (*new.buffers, *new.body.allocs) if x.facts]:
        why = f"what is declared of {promised[0].name} might not hold of its new form"
        raise Refusal(None, why, "leave the arrays that have facts as they are")
    before = [node for nest in changed_nests(new, old) for node in visit.walk(nest)]
    if not any(isinstance(x, Report) or while_condition(x) or atomic_call(x) for x in before):
        return
    after = [node for nest in changed_nests(old, new) for node in visit.walk(nest)]
    if _loose_atomics(after) or sum(map(_is_fetch, after)) < sum(map(_is_fetch, before)):
        why = "an atomic would no longer read and write one element in one step"
        raise Refusal(None, why, "leave the buffer that it updates as it is")
    if _reports(before) - _reports(after):
        why = "an assert or a print would be lost"
        raise Refusal(None, why, "give it a block of its own, or leave this block where it is")
    for node in after:
        if condition := while_condition(node):
            tested = {load.buffer for load in visit.loads(condition)}
            is_whole = not tested.isdisjoint(visit.buffers_written(node))
        else:
            parts = (part for expr in visit.own_exprs(node) for part in visit.walk_expr(expr))
            is_whole = not any(isinstance(part, Call) and part.op == WHILE for part in parts)
        if not is_whole:
            why = "it would copy a `while` loop without what ends it"
            raise Refusal(None, why, "name a loop inside the `while`")


def _is_fetch(stmt: Stmt) -> bool:
    return fetched_from(stmt) is not None


def _loose_atomics(stmts: Sequence[Stmt]) -> bool:
    parts = (x for stmt in stmts for expr in visit.own_exprs(stmt) for x in visit.walk_expr(expr))
    whole = (
        isinstance(stmt, Store) and call.args[0] == Load(stmt.buffer, stmt.indices)
        for stmt in stmts
        if (call := atomic_call(stmt))
    )
    return sum(isinstance(x, Call) and x.op in ATOMICS for x in parts) > sum(whole)


def _reports(stmts: Iterable[Stmt]) -> set[object]:
    found = (stmt for stmt in stmts if isinstance(stmt, Assert | Print))
    return {stmt.message if isinstance(stmt, Assert) else stmt.texts for stmt in found}
