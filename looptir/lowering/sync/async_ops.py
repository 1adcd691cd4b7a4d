"""What runs in the background, and is committed as one group."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from dataclasses import replace

from looptir.intrin.ptx.cp_async import CP_ASYNC_GROUP
from looptir.intrin.staging import effects_in, intrinsic_of
from looptir.ir import make
from looptir.ir.analysis.access import Access, Site, accesses, common_loops
from looptir.ir.analysis.dependence import agreement
from looptir.ir.expr import Buffer, Const, Load, Select
from looptir.ir.lowered.helper import CommitGroup
from looptir.ir.stmt import (
    Async,
    Barrier,
    For,
    Let,
    LoopKind,
    PipelinePart,
    ProducerConsumer,
    Seq,
    Stmt,
    Store,
    TileOp,
    Wait,
    seq,
)
from looptir.ir.visit import buffers_read, buffers_written, redirect, rewrite, walk
from looptir.lowering.kernel_ir import KernelIR, Storage
from looptir.lowering.walks import buffers_in, for_each, replace_outermost


def group_async_ops(kernel: KernelIR) -> KernelIR:
    """Neighbouring tiles that work on registers share a group, since each group costs a wait."""
    storage = dict(kernel.storage)

    def grouped(stmt: Stmt, site: Site) -> Stmt | None:
        if isinstance(stmt, Async):
            return stmt
        if isinstance(stmt, Seq):
            members: list[Stmt] = []
            for group, run in itertools.groupby(_with_background_copies(kernel, stmt), _group_of):
                if group and group.pin:
                    members += (
                        _on_registers(group, x, site, storage) for x in _independent_runs(run)
                    )
                else:
                    members += (replace_outermost(member, site, grouped) for member in run)
            return seq(members)
        if not (group := _group_of(stmt)):
            return None
        return _on_registers(group, stmt, site, storage) if group.pin else Async(group, stmt)

    if not any(isinstance(node, TileOp) for node in walk(kernel.body)):
        return kernel
    _check_async_stores(kernel)
    return replace(
        kernel, body=replace_outermost(kernel.body, kernel.site, grouped), storage=storage
    )


def _group_of(stmt: Stmt) -> CommitGroup | None:
    """The group of the statement's intrinsics, if it does nothing else."""
    groups = {effects.group for effects in effects_in(stmt)}
    if (
        len(groups) != 1
        or None in groups
        or isinstance(stmt, Let | PipelinePart)
        or _is_chained(stmt)
    ):
        return None
    return None if any(isinstance(x, Async | Wait | Barrier) for x in walk(stmt)) else groups.pop()


def _is_chained(stmt: Stmt) -> bool:
    """Whether one tile's accumulator is another's operand: a wait has to come between them."""
    tiles = (node for node in walk(stmt) if isinstance(node, TileOp))
    operands = {b for tile in tiles for b in buffers_read(tile) if b not in buffers_written(tile)}
    return any(buffer.is_fragment and buffer in operands for buffer in buffers_written(stmt))


def _independent_runs(stmts: Iterable[Stmt]) -> list[Stmt]:
    runs: list[Stmt] = []
    for stmt in stmts:
        if runs and not _is_chained(joined := seq([runs[-1], stmt])):
            runs[-1] = joined
        else:
            runs.append(stmt)
    return runs


def _on_registers(
    group: CommitGroup, run: Stmt, site: Site, storage: dict[Buffer, Storage]
) -> Stmt:
    """Where an intrinsic promotes, the run sums into registers of its own, which are then added."""
    promoted: dict[Buffer, None] = {}
    for write in (access for access in accesses(run, site) if access.is_write):
        operand = next(b for b in buffers_in(write.block) if b is not write.buffer)
        intrinsic = intrinsic_of(write.block)
        if intrinsic and intrinsic.promotes(operand.dtype, write.buffer.dtype):
            promoted[write.buffer] = None
    before: list[Stmt] = []
    after: list[Stmt] = []
    for total in promoted:
        partial = replace(total, name=f"{total.name}_partial")
        storage[partial] = Storage(site.loop_vars)
        run = redirect(run, total, partial)
        before.append(for_each(partial, _cleared))
        after.append(for_each(total, functools.partial(_added, partial)))
    return seq([*before, Async(group, rewrite(run, _unrolled)), *after])


def _cleared(element: Load) -> Store:
    return Store(element.buffer, element.indices, make.cast(element.dtype, 0))


def _added(source: Buffer, element: Load) -> Store:
    return Store(element.buffer, element.indices, make.add(element, Load(source, element.indices)))


def _unrolled(stmt: Stmt) -> Stmt:
    is_fixed = isinstance(stmt, For) and isinstance(stmt.extent, Const)
    return replace(stmt, kind=LoopKind.UNROLLED) if isinstance(stmt, For) and is_fixed else stmt


def _with_background_copies(kernel: KernelIR, sequence: Seq) -> list[Stmt]:
    """A copy to shared memory that is needed only after a producer's pipeline lands meanwhile."""
    members = list(sequence.stmts)
    for place, member in enumerate(members):
        if buffer := _copied_to(kernel, member):
            later = members[place + 1 :]
            end = next((n for n, x in enumerate(later) if buffer in buffers_in(x)), None)
            if any(isinstance(node, ProducerConsumer) for node in walk(seq(later[:end]))):
                members[place] = Async(CP_ASYNC_GROUP, member)
    return members


def _copied_to(kernel: KernelIR, stmt: Stmt) -> Buffer | None:
    """The shared buffer that the statement fills from an unchanging global one, if that is all."""
    stores = [node for node in walk(stmt) if isinstance(node, Store)]
    if len(stores) != 1 or any(isinstance(node, TileOp | Async) for node in walk(stmt)):
        return None
    target, source = stores[0].buffer, stores[0].value
    if isinstance(source, Select) and isinstance(source.if_false, Const):
        source = source.if_true
    is_copy = isinstance(source, Load) and source.buffer.scope == "global"
    return (
        target
        if is_copy and target.is_shared and kernel.written.isdisjoint(buffers_in(stmt))
        else None
    )


def _check_async_stores(kernel: KernelIR) -> None:
    """Their wait only frees the source, so nothing may depend on when they land."""
    found = accesses(kernel.body, kernel.site)
    for store in found:
        is_async = bool(store.site.blocks) and _group_of(store.block)
        in_global = store.is_write and store.buffer.scope == "global"
        if in_global and is_async and not _is_last_use(kernel, store, found):
            raise kernel.error(
                store.block,
                f"asynchronous stores to {store.buffer.name} land at some later time, but this "
                "kernel also writes it elsewhere, or may read it afterwards",
                "distribute the copy instead",
            )


def _is_last_use(kernel: KernelIR, store: Access, found: list[Access]) -> bool:
    """Whether each element's only other use is a read, earlier in the iteration that stores it."""
    for number, other in enumerate(found):
        if other.buffer is store.buffer and other is not store:
            loops = {loop.var for loop in common_loops([other, store])} - {kernel.threads.lane.var}
            together = all(map(agreement(other, store).forces, loops))
            if other.is_write or number > found.index(store) or not together:
                return False
    return True
