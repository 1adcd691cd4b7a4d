"""Statements that must run as often as the program says, however many threads reach them."""

from __future__ import annotations

from collections.abc import Sequence

from looptir.ir import make
from looptir.ir.stmt import For, Print, Stmt
from looptir.ir.visit import map_children, walk
from looptir.lowering.threads import HardwareAxis
from looptir.lowering.walks import when


def on_one_thread(nest: Stmt, axes: Sequence[HardwareAxis]) -> Stmt:
    """Along each axis that no loop around such a statement is bound to, the first runs it."""

    def visit(stmt: Stmt, idle: Sequence[HardwareAxis]) -> Stmt:
        if isinstance(stmt, Print):
            return when(make.all_of(make.equal(axis.var, 0) for axis in idle), stmt)
        if isinstance(stmt, For):
            idle = [axis for axis in idle if axis.name != stmt.thread]
        return map_children(stmt, lambda child: visit(child, idle))

    if not any(isinstance(node, Print) for node in walk(nest)):
        return nest
    return visit(nest, [axis for axis in axes if axis.extent != 1])
