"""Consumers whose statements work on different iterations, so that a GEMM runs under other work."""

from __future__ import annotations

from dataclasses import replace

from looptir.ir import make
from looptir.ir.analysis.access import Site
from looptir.ir.arith import Sum, simplify_condition
from looptir.ir.expr import Buffer, Expr, Load, Var
from looptir.ir.stmt import (
    Acquire,
    Declare,
    For,
    Let,
    PipelinePart,
    ProducerConsumer,
    Release,
    Stmt,
    seq,
)
from looptir.ir.visit import substitute, variables_in
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.mapping.guards import drop_known_guards
from looptir.lowering.pipeline.mbarriers import loads_and_work
from looptir.lowering.pipeline.plan import is_rotated
from looptir.lowering.pipeline.position import Position
from looptir.lowering.pipeline.prefetch import Staged, prefetched
from looptir.lowering.walks import buffers_in, is_in_memory, replace_outermost, when


def rotate_consumers(kernel: KernelIR) -> KernelIR:
    """The loop keeps its loads, and is followed by a prologue, a steady state and an epilogue."""
    positions: list[Position] = []
    counters = dict(kernel.counters)

    def rotated(loop: Stmt, site: Site) -> Stmt | None:
        if not isinstance(loop, ProducerConsumer) or not is_rotated(loop):
            return None
        loads, work = loads_and_work(loop)
        parts, depth = _parts(work), loop.depth or 1
        bindings = []
        for lag in sorted({x.stage for x in parts if loop.stage in variables_in(x.stmt)}):
            # Each stage of the loop is at a place of its own in the circular buffers.
            position, stage = Position.named(f"{loop.var.name}_lag{lag}", depth), Var("stage")
            values: dict[Var, Expr] = {loop.stage: stage, loop.phase: Load(position.phase, ())}
            parts = [
                replace(x, stmt=substitute(x.stmt, values)) if x.stage == lag else x for x in parts
            ]
            parts.append(Staged(position.advance(), lag, 1 + max(x.order for x in parts)))
            positions.append(position)
            bindings.append((stage, Load(position.stage, ())))
            counters[stage] = Sum.of(depth)
        runs = simplify_condition(make.less(0, loop.extent), site.ranges)
        own = _within_a_step(kernel, loop, parts)
        phases: list[Stmt] = []
        for phase in prefetched(kernel, loop, site, parts, loop.period):
            phase = drop_known_guards(phase, site.given(runs).ranges)
            phases.append(_each_step(phase, bindings, own, loop.period > 1 and len(phases) == 1))
        return seq([replace(loop, body=seq(loads), rotated=True), when(runs, seq(phases))])

    body = replace_outermost(kernel.body, kernel.site, rotated)
    for position in positions:
        body = position.declared(body)
    return replace(kernel, body=body, counters=counters) if positions else kernel


def _parts(work: list[Stmt]) -> list[Staged]:
    """An acquire goes with the statement after it, and a release with the one before."""
    parts: list[Staged] = []
    acquires: list[Stmt] = []
    for stmt in work:
        if isinstance(stmt, Acquire):
            acquires.append(stmt)
        elif isinstance(stmt, Release):
            parts[-1] = replace(parts[-1], stmt=seq([parts[-1].stmt, stmt]))
        else:
            assert isinstance(stmt, PipelinePart)
            parts.append(Staged(seq([*acquires, stmt.body]), *stmt.places[0]))
            acquires = []
    return parts


def _within_a_step(kernel: KernelIR, loop: For, parts: list[Staged]) -> list[Buffer]:
    """The registers that hold nothing from one step to the next, which the compiler cannot see."""
    stages: dict[Buffer, set[int]] = {}
    for part in parts:
        for buffer in buffers_in(part.stmt):
            stages.setdefault(buffer, set()).add(part.stage)
    return [
        buffer
        for buffer, used in stages.items()
        if len(used) == 1 and not is_in_memory(buffer) and buffer in kernel.storage
        if loop.var in kernel.storage[buffer].fresh_in
    ]


def _each_step(
    phase: Stmt, bindings: list[tuple[Var, Load]], own: list[Buffer], is_unrolled: bool
) -> Stmt:
    if not isinstance(phase, For):
        return phase
    if is_unrolled and isinstance(phase.body, For):
        return replace(phase, body=_each_step(phase.body, bindings, own, False))
    body, used = phase.body, buffers_in(phase.body)
    for buffer in (buffer for buffer in reversed(own) if buffer in used):
        body = Declare(buffer, body)
    for var, value in reversed(bindings):
        body = Let(var, value, body)
    return replace(phase, body=body)
