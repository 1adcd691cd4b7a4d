"""Unrolled loops: their limit, and spelling out their copies where the schedule asked for that."""

from __future__ import annotations

from looptir.ir.expr import Const
from looptir.ir.stmt import For, LoopKind, Stmt, annotation, seq
from looptir.ir.visit import children, rewrite, substitute
from looptir.lower.annotations import EXPAND
from looptir.lower.draft import Draft

MAX_UNROLLED = 65_536  # statements of one nest; a compiler would try any number


def expand_loops(draft: Draft) -> Draft:
    def expanded(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and annotation(stmt, EXPAND) and isinstance(stmt.extent, Const):
            values = (Const(value, stmt.var.dtype) for value in range(int(stmt.extent)))
            return seq(substitute(stmt.body, {stmt.var: value}) for value in values)
        return stmt

    _unrolled_size(draft, draft.body)
    return draft.with_body(rewrite(draft.body, expanded))


def _unrolled_size(draft: Draft, stmt: Stmt) -> int:
    """The statements that `stmt` comes to. Refuses the innermost loop that is past the limit."""
    size = sum(_unrolled_size(draft, child) for child in children(stmt)) or 1
    if isinstance(stmt, For) and stmt.kind is LoopKind.UNROLLED and isinstance(stmt.extent, Const):
        size *= int(stmt.extent)
        if size > MAX_UNROLLED:
            raise draft.error(
                stmt,
                f"unrolling {stmt.var.name} gives {size:,} statements, "
                f"and the limit is {MAX_UNROLLED:,}",
                "split the loop, and unroll or vectorize only its inner part",
            )
    return size
