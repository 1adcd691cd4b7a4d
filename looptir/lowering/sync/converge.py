"""Bringing every thread to each barrier of a kernel that a script wrote for threads.

Control flow on which threads may disagree gives way, around a barrier, to a flag in each thread.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import groupby

from looptir.intrin.ptx.sync import SYNC_THREADS_OR
from looptir.ir import make
from looptir.ir.analysis.access import Site
from looptir.ir.dtype import BOOL
from looptir.ir.expr import TRUE, Address, Buffer, Const, Expr, Load, Var
from looptir.ir.stmt import (
    Barrier,
    Declare,
    For,
    If,
    Invoke,
    Let,
    LoopKind,
    Seq,
    Stmt,
    Store,
    seq,
    while_condition,
    while_loop,
)
from looptir.ir.threads.lockstep import without_invariants
from looptir.ir.visit import loads, map_children, map_exprs, walk
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.walks import when


def converge_at_barriers(kernel: KernelIR) -> KernelIR:
    if not kernel.as_written:
        return kernel
    body = _Converger(kernel).visit(kernel.body, kernel.site, TRUE)
    return kernel.with_body(map_exprs(body, without_invariants))


def _has_barrier(stmt: Stmt) -> bool:
    return any(isinstance(node, Barrier) for node in walk(stmt))


@dataclass(frozen=True)
class _Converger:
    kernel: KernelIR

    def visit(self, stmt: Stmt, site: Site, active: Expr) -> Stmt:
        """All threads reach it. Those for which `active` is false only meet the others."""
        if not _has_barrier(stmt):
            return when(active, stmt)
        match stmt:
            case Barrier():
                return stmt
            case Seq(stmts):
                runs = groupby(stmts, _has_barrier)
                parts = (x for waits, run in runs for x in (run if waits else [seq(run)]))
                return seq(self.visit(part, site, active) for part in parts)
            case Let(var, value) if active != TRUE:
                stmt = replace(stmt, value=make.select(active, value, make.cast(var.dtype, 0)))
            case If(condition) if active != TRUE or self.kernel.variation.of(site, condition):
                return self._branches(stmt, site, active)
            case For(_, extent) if self.kernel.variation.of(site, extent) or (
                active != TRUE and not isinstance(extent, Const)
            ):
                return self._loop(stmt, site, active)
            case For(kind=LoopKind.VECTORIZED):
                stmt = replace(stmt, kind=LoopKind.UNROLLED)
        around = stmt
        return map_children(stmt, lambda x: self.visit(x, site.inside(around, x), active))

    def _branches(self, stmt: If, site: Site, active: Expr) -> Stmt:
        holds = make.binary("and", active, stmt.condition)
        taken = Var("taken", BOOL) if loads(holds) else holds
        body = [self.visit(stmt.then, site, taken)]
        if stmt.otherwise:
            passed = make.binary("and", active, make.logical_not(taken))
            body.append(self.visit(stmt.otherwise, site, passed))
        return (
            Let(taken, holds, seq(body))
            if isinstance(taken, Var) and taken is not holds
            else seq(body)
        )

    def _loop(self, loop: For, site: Site, active: Expr) -> Stmt:
        """It goes on while any thread has an iteration left."""
        mine, anyone = (Load(Buffer(name, (), BOOL, "local"), ()) for name in ("running", "busy"))
        count = Load(Buffer("count", (), loop.var.dtype, "local"), ())
        extent, is_while = Var("extent", loop.extent.dtype), bool(while_condition(loop))
        test = while_condition(loop) or make.less(count, extent)

        def vote(given: Expr) -> list[Stmt]:
            own = Store(mine.buffer, (), make.binary("and", given, test))
            meet = Invoke(SYNC_THREADS_OR, (Address(anyone.buffer, ()),))
            return [own, Store(anyone.buffer, (), mine), meet]

        running = Var("active", BOOL)
        body: Stmt = Let(running, mine, self.visit(loop.body, site.inside(loop), running))
        if not is_while:
            body = seq([Let(loop.var, count, body), Store(count.buffer, (), make.add(count, 1))])
        whole = seq([*vote(active), while_loop(anyone, seq([body, *vote(mine)]))])
        if not is_while:
            zero = Store(count.buffer, (), Const(0, count.dtype))
            limit = make.select(active, loop.extent, Const(0, extent.dtype))
            whole = Let(extent, limit, Declare(count.buffer, seq([zero, whole])))
        return Declare(mine.buffer, Declare(anyone.buffer, whole))
