"""What only a run decides, and every step must leave in place."""

from __future__ import annotations

from collections.abc import Iterable

from looptir.ir import visit
from looptir.ir.expr import Call
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import WHILE, Assert, Print, Stmt, while_condition
from looptir.schedule.analysis.locate import Refusal
from looptir.schedule.analysis.nest_index import changed_nests


def require_kept(old: PrimFunc, new: PrimFunc) -> None:
    """Refuse a step that drops an `assert` or a `print`, or takes a `while` loop apart."""
    before = [node for nest in changed_nests(new, old) for node in visit.walk(nest)]
    if not any(isinstance(node, Assert | Print) or while_condition(node) for node in before):
        return
    after = [node for nest in changed_nests(old, new) for node in visit.walk(nest)]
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


def _reports(stmts: Iterable[Stmt]) -> set[object]:
    found = (stmt for stmt in stmts if isinstance(stmt, Assert | Print))
    return {stmt.message if isinstance(stmt, Assert) else stmt.texts for stmt in found}
