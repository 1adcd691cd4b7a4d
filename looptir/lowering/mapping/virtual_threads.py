"""Virtual threads: each thread runs several in step, one statement at a time."""

from __future__ import annotations

from dataclasses import replace

from looptir.ir.atomics import atomic_call
from looptir.ir.expr import Const, Var
from looptir.ir.stmt import VIRTUAL_AXES, For, If, LoopKind, Print, Seq, Stmt
from looptir.ir.visit import (
    loads,
    map_children,
    own_exprs,
    rewrite,
    substitute,
    variables,
    variables_in,
    walk,
)
from looptir.lowering.kernel_ir import KernelIR

_MOST_VIRTUAL = 64


def sink_virtual_threads(kernel: KernelIR) -> KernelIR:
    """What is the same for all of them, such as a cooperative fill, runs once."""

    def sunk(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, For) or stmt.thread not in VIRTUAL_AXES:
            return stmt
        if not isinstance(stmt.extent, Const) or int(stmt.extent) > _MOST_VIRTUAL:
            raise kernel.error(
                stmt,
                f"virtual threads are unrolled, so {stmt.var.name} needs a constant extent of at "
                f"most {_MOST_VIRTUAL}, not {stmt.extent}",
                "split off a small constant, and bind that",
            )
        return _sink(stmt, stmt.body) if int(stmt.extent) else Seq(())

    return kernel.with_body(rewrite(kernel.body, sunk))


def _sink(loop: For, stmt: Stmt) -> Stmt:
    counts = any(isinstance(node, Print) or atomic_call(node) for node in walk(stmt))
    if loop.var not in variables_in(stmt) and not counts:
        return stmt
    if is_transparent(stmt) and loop.var not in variables(*own_exprs(stmt)):
        return map_children(stmt, lambda child: _sink(loop, child))
    var = Var(loop.var.name, loop.var.dtype)
    body = substitute(stmt, {loop.var: var})
    return replace(loop, var=var, body=body, kind=LoopKind.UNROLLED, thread=None, annotations=())


def is_transparent(stmt: Stmt) -> bool:
    """Whether virtual threads that agree on its expressions can go through it together."""
    if isinstance(stmt, For) and stmt.kind is LoopKind.VECTORIZED:
        return False
    return isinstance(stmt, Seq | For | If) and not loads(*own_exprs(stmt))
