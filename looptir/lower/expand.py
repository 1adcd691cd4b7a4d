"""Spelling out the copies of an unrolled loop, where the schedule asked for that."""

from __future__ import annotations

from looptir.ir.expr import Const
from looptir.ir.stmt import For, Stmt, annotation, seq
from looptir.ir.visit import rewrite, substitute
from looptir.lower.annotations import EXPAND
from looptir.lower.draft import Draft


def expand_loops(draft: Draft) -> Draft:
    def expanded(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and annotation(stmt, EXPAND) and isinstance(stmt.extent, Const):
            values = (Const(value, stmt.var.dtype) for value in range(int(stmt.extent)))
            return seq(substitute(stmt.body, {stmt.var: value}) for value in values)
        return stmt

    return draft.with_body(rewrite(draft.body, expanded))
