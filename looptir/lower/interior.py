"""One test for all of a thread's part of a padded tile, in place of a branch for each vector."""

from __future__ import annotations

from dataclasses import replace

from looptir.ir import make
from looptir.ir.arith import Ranges, Sum, as_facts, atom_variables, fact_to_expr
from looptir.ir.expr import Const, Select, Var
from looptir.ir.stmt import For, If, LoopKind, Stmt, Store
from looptir.ir.visit import loads
from looptir.lower.scan import ranges_inside


def with_interior_case(stmt: Stmt, ranges: Ranges) -> If | None:
    """For unrolled vectors that fill a fragment with `if_then_else(inside, value, padding)`.

    Away from the edge there is then no branch, so the vectors can share what they load.
    """
    match stmt:
        case For(_, Const(runs), For(body=Store(value=Select() as choice) as store) as run):
            vectors = (stmt.kind, run.kind) == (LoopKind.UNROLLED, LoopKind.VECTORIZED)
        case _:
            return None
    if not (vectors and runs > 1 and store.buffer.is_fragment and loads(choice.if_true)):
        return None
    inside = ranges_inside(run, store, ranges_inside(stmt, run, ranges))
    facts, others = as_facts([choice.condition], inside)
    worst = [_least(fact, {stmt.var, run.var}, inside) for fact in facts]
    tests = [fact for fact in worst if fact is not None and ranges.interval(fact)[1] >= 0]
    if others or loads(choice.condition) or not tests or len(tests) < len(facts):
        return None
    plain = replace(stmt, body=replace(run, body=replace(store, value=choice.if_true)))
    return If(make.all_of(fact_to_expr(fact, ranges) for fact in tests), plain, stmt)


def _least(value: Sum, loops: set[Var], ranges: Ranges) -> Sum | None:
    """A lower bound that holds in all iterations of `loops`."""
    moving, fixed = value.partition(lambda atom: not loops.isdisjoint(atom_variables(atom)))
    low = ranges.interval(moving)[0]
    return fixed + low if isinstance(low, int) else None
