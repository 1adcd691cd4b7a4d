"""The back end for pipelines that the threads feed themselves, by `cp.async` or plain loads.

The result is still a sequential program, so its fences and barriers follow as for any other.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from looptir.intrin.ptx.cp_async import CP_ASYNC_GROUP
from looptir.intrin.staging import effects_in
from looptir.ir import make
from looptir.ir.analysis.access import Site
from looptir.ir.expr import Expr, Var
from looptir.ir.lowered.helper import CommitGroup
from looptir.ir.stmt import NOTHING, Async, Pipeline, Stmt, Wait, new_block_uid, seq, unrolled
from looptir.ir.visit import buffers_written, substitute
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.sync.barriers import barrier_at
from looptir.lowering.walks import buffers_in, when


@dataclass(frozen=True)
class Staged:
    """A statement's place in a pipeline."""

    stmt: Stmt
    stage: int
    order: int
    is_async: bool = False  # it copies to shared memory in the background

    def __str__(self) -> str:
        names = ", ".join(buffer.name for buffer in buffers_written(self.stmt))
        return f"the statement that writes {names} (stage {self.stage}, order {self.order})"


def prefetched(
    kernel: KernelIR, loop: Pipeline, site: Site, parts: Sequence[Staged], period: int = 1
) -> tuple[Stmt, Stmt, Stmt]:
    """The prologue, the steady state and the epilogue.

    `period` steps are unrolled, so that the copies in registers have constant indices.
    """
    lag, count = max((part.stage for part in parts), default=0), loop.extent
    uid = new_block_uid()
    group = _commit_group(kernel, loop, parts)
    parts = _with_waits(kernel, loop, site, sorted(parts, key=lambda part: part.order), group, uid)
    last_copy = next((part for part in reversed(parts) if part.is_async), None)

    def step(start: Expr, ahead: int, stages: range, guarded: range) -> Stmt:
        """Stage 0 works on iteration `start + ahead`."""
        stmts: list[Stmt] = []
        for part in parts:
            iteration, tests = make.add(start, ahead - part.stage), []
            if part.stage in guarded:
                tests += [make.binary(">=", iteration, 0)] * (ahead < part.stage)
                tests.append(make.less(iteration, count))
            stmt = substitute(part.stmt, {} if iteration is loop.var else {loop.var: iteration})
            stmt = when(make.all_of(tests), stmt) if part.stage in stages else NOTHING
            if part.is_async:
                # An empty group still counts, so the waits need no special case at either end.
                stmt = Async(group, stmt, part is last_copy, awaited=True, uid=uid)
            stmts.append(stmt)
        return seq(stmts)

    early, turn, within, late = (Var(loop.var.name, loop.var.dtype) for _ in range(4))
    every = range(lag + 1)
    prologue = unrolled(early, lag, step(early, 0, range(lag), every)) if lag else NOTHING
    if (
        loop.depth and not loop.specialized
    ):  # Only fills run ahead, so a guard on them is smaller than an epilogue.
        return (
            prologue,
            loop.as_loop(loop.var, count, step(loop.var, lag, every, range(lag))),
            NOTHING,
        )
    steps = make.binary("max", make.sub(count, lag), 0)
    position = make.add(make.mul(turn, period), within) if period > 1 else turn
    steady = step(position, lag, every, range(0))
    if period > 1:
        steady = unrolled(within, period, when(make.less(position, steps), steady))
    epilogue = unrolled(late, lag, step(make.add(steps, late), lag, range(1, lag + 1), every))
    return prologue, loop.as_loop(turn, make.ceildiv(steps, period), steady), epilogue


def _commit_group(kernel: KernelIR, loop: Pipeline, parts: Sequence[Staged]) -> CommitGroup:
    """The one that the background copies declare. Plain ones become `cp.async`."""
    copies = seq(part.stmt for part in parts if part.is_async)
    group, *others = {x.group or CP_ASYNC_GROUP for x in effects_in(copies)} or [CP_ASYNC_GROUP]
    if others:
        why = "the fills of this pipeline complete in different commit groups"
        raise kernel.error(loop, why, "tensorize all of them with one intrinsic, or none")
    return group


def _with_waits(
    kernel: KernelIR,
    loop: Pipeline,
    site: Site,
    parts: Sequence[Staged],
    group: CommitGroup,
    uid: int,
) -> list[Staged]:
    """A step commits one group of copies, whose wait goes before its first use."""
    copies, lag = [part for part in parts if part.is_async], max(part.stage for part in parts)
    before: dict[int, Staged] = {}
    for stage in sorted({copy.stage for copy in copies}, reverse=True):
        filled = {b for copy in copies if copy.stage == stage for b in buffers_written(copy.stmt)}
        users = [p for p in parts if not p.is_async and not filled.isdisjoint(buffers_in(p.stmt))]
        first = min(users, key=lambda part: (part.stage, part.order), default=parts[-1])
        # Before the copies, the one barrier also tells that their stage has been left.
        order = min(first.order, copies[0].order) if stage < first.stage == lag else first.order
        pending = first.stage - stage - (order <= copies[-1].order)
        if pending < 0:
            why = f"what stage {stage} copies is not first used after all copies of a step began"
            raise kernel.error(loop, why, "give the statements that use it a later stage")
        reach = kernel.threads.reach_across(kernel.threads.variables)
        wait = Wait(group, pending, (uid,), carried=True)
        barrier = barrier_at(kernel, reach, site.inside(loop), loop)
        before.setdefault(order, replace(first, stmt=seq([wait, barrier]), is_async=False))
    return [each for part in parts for each in (before.get(part.order), part) if each]
