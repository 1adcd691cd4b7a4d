"""On the CPU: a ragged vectorised loop runs without its guard wherever the tile is whole."""

from __future__ import annotations

from dataclasses import replace

from looptir.ir import make
from looptir.ir.arith import Ranges, as_facts, fact_to_expr, simplify_condition, substitute_sum
from looptir.ir.arith.normal import Sum
from looptir.ir.expr import Const, Expr, Var
from looptir.ir.stmt import For, If, LoopKind, Stmt
from looptir.ir.visit import loads, map_children, substitute, variables
from looptir.lower.draft import Draft
from looptir.lower.scan import ranges_inside, when


def peel_whole_vectors(draft: Draft) -> Draft:
    def visit(stmt: Stmt, ranges: Ranges) -> Stmt:
        stmt = map_children(stmt, lambda child: visit(child, ranges_inside(stmt, child, ranges)))
        match stmt:
            case For(var, Const() as extent, If(condition, then, None), LoopKind.VECTORIZED):
                inside = ranges_inside(stmt, stmt.body, ranges)
                if (whole := _for_all(condition, var, int(extent), inside)) is not None:
                    edge = Var(var.name, var.dtype)
                    ragged = For(edge, extent, substitute(stmt.body, {var: edge}))
                    return when(simplify_condition(whole, ranges), replace(stmt, body=then), ragged)
        return stmt

    return draft.with_body(visit(draft.body, draft.ranges))


def _for_all(condition: Expr, var: Var, count: int, ranges: Ranges) -> Expr | None:
    """When `condition` holds for every value of `var`. A linear one is decided at an end."""
    facts, others = as_facts([condition], ranges)
    if not count or loads(condition) or var in variables(*others):
        return None
    for fact in facts:
        step = fact.coefficient(var)
        if step is None or step.terms:
            return None
        worst = Sum.of(count - 1 if step.const < 0 else 0)
        others.append(fact_to_expr(substitute_sum(fact, {var: worst}, ranges), ranges))
    return make.all_of(others)
