"""Replacing tiles, waits, fences and barriers by the instructions that do them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from looptir.intrin.base import Context, Executor, Instruction
from looptir.intrin.ptx import mbarrier
from looptir.intrin.staging import effects_in, is_producer_load
from looptir.ir import make
from looptir.ir.analysis.access import Access, Site, accesses
from looptir.ir.analysis.dependence import agreement
from looptir.ir.analysis.region import exact_image, whole
from looptir.ir.expr import FALSE, TRUE, Address, Buffer, Const, Expr
from looptir.ir.lowered.helper import CommitGroup, Helper
from looptir.ir.lowered.kernel import TensorMap
from looptir.ir.stmt import (
    NOTHING,
    Async,
    Barrier,
    Comment,
    Fence,
    For,
    Invoke,
    LoopKind,
    Seq,
    Stmt,
    Store,
    TileOp,
    Wait,
    seq,
)
from looptir.ir.visit import buffers_read, buffers_written, rewrite, walk
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.memory.fragment_layouts import register_count
from looptir.lowering.walks import buffers_in, replace_outermost, when


def new_context(kernel: KernelIR, op: TileOp, tensor_maps: list[TensorMap]) -> Context:
    return Context(kernel.ranges, kernel.needs, tensor_maps, dict(op.hints), op.accumulate)


def emit_tile(kernel: KernelIR, op: TileOp, site: Site, context: Context) -> Stmt:
    with kernel.matched(op, site) as (intrinsic, tile):
        assert isinstance(intrinsic, Instruction)
        code = intrinsic.emit(tile, context)
    if intrinsic.effects.on_mbarrier:  # Its pipeline chooses the thread, and drops the guards.
        return code
    leads = intrinsic.effects.executor is Executor.LEADER
    return when(make.all_of([*tile.guards, _is_leader(kernel) if leads else TRUE]), code)


def _is_leader(kernel: KernelIR) -> Expr:
    return kernel.threads.first_along([kernel.threads.lane.var])


def emit_instructions(kernel: KernelIR) -> KernelIR:
    """Moves of fragments come out as nests to distribute. A producer's loads are left for later."""
    maps = list(kernel.tensor_maps)

    def emitted(stmt: Stmt, site: Site) -> Stmt | None:
        if not isinstance(stmt, TileOp) or is_producer_load(stmt):
            return None
        return emit_tile(kernel, stmt, site, new_context(kernel, stmt, maps))

    kernel = kernel.with_body(_without_zero_inits(kernel))
    body = replace_outermost(_keeping_operands(kernel), kernel.site, emitted)
    return replace(kernel, body=body, tensor_maps=tuple(maps))


def _without_zero_inits(kernel: KernelIR) -> Stmt:
    """Where a tile is sure to be the first to touch zeros, it overwrites instead."""

    size = partial(register_count, kernel=kernel)
    stores = (x for x in walk(kernel.body) if isinstance(x, Store) and x.buffer.is_fragment)
    copied = {
        b
        for x in stores
        for b in buffers_read(x)
        if b is not x.buffer and b.is_fragment and size(b) <= size(x.buffer)
    }

    def folded(stmt: Stmt, site: Site) -> Stmt | None:
        if not isinstance(stmt, Seq):
            return None
        members = list(stmt.stmts)
        for position, member in enumerate(members):
            buffer = _zeroed(member, site)
            later = range(position + 1, len(members))
            user = next((n for n in later if buffer and buffer in buffers_in(members[n])), None)
            if buffer and user and (new := _overwriting(members[user], buffer, site, copied)):
                members[position], members[user] = NOTHING, new
        return seq(replace_outermost(member, site, folded) for member in members)

    if not any(effects.can_overwrite for effects in effects_in(kernel.body)):
        return kernel.body
    return replace_outermost(kernel.body, kernel.site, folded)


def _covers_buffer(write: Access, site: Site) -> bool:
    image = exact_image(write.indices, write.site, write.site.loop_vars[len(site.loops) :])
    unconditional = write.site.conditions == site.conditions
    return bool(image and unconditional and image.box == whole(write.buffer, site.loop_ranges))


def _zeroed(stmt: Stmt, site: Site) -> Buffer | None:
    """The fragment that the statement fills with zeros, if that is all it does."""
    written = buffers_written(stmt)
    if len(written) != 1 or not written[0].is_fragment or len(buffers_in(stmt)) != 1:
        return None
    found = accesses(stmt, site)
    store = found[0].stmt
    zero = isinstance(store, Store) and store.value == make.cast(written[0].dtype, 0)
    return written[0] if len(found) == 1 and zero and _covers_buffer(found[0], site) else None


def _overwriting(stmt: Stmt, buffer: Buffer, site: Site, copied: set[Buffer]) -> Stmt | None:
    """Only this copy of the tile changes: a pipeline may have made others."""
    found = [access for access in accesses(stmt, site) if access.buffer is buffer]
    write = found[-1]
    if len(found) != 2 or found[0].stmt is not write.stmt or not _covers_buffer(write, site):
        return None
    if not write.site.blocks or not any(x.can_overwrite for x in effects_in(write.block)):
        return None
    in_tile = {node.var for node in walk(write.block) if isinstance(node, For)}
    around = [var for var in write.site.loop_vars[len(site.loops) :] if var not in in_tile]
    repeating = [v for v in around if not any(v in index.variables for index in write.indices)]
    agreed = agreement(write, write, (*site.loop_vars, *repeating))
    runs = all(site.ranges.proves(write.site.loop_ranges.extents[var] - 1) for var in around)
    if not runs or not all(map(agreed.forces, around)):
        return None
    # Overwritten only at run time, it seems live all along, and its copy cannot take its place.
    rolled = (x.var for x in write.site.loops if x.kind is not LoopKind.UNROLLED)
    if buffer in copied and not set(repeating).isdisjoint(rolled):
        return None
    later: Expr = FALSE
    for var in repeating:
        later = make.binary("or", later, make.binary(">", var, 0))
    return rewrite(
        stmt,
        lambda x: replace(x, accumulate=later) if x is write.block and isinstance(x, TileOp) else x,
    )


def pinned(kernel: KernelIR, group: CommitGroup, buffers: Iterable[Buffer]) -> Stmt:
    """Keep the compiler from moving accesses to a group's registers across this point."""
    return seq(on_fragment(kernel, group.pin, b) for b in buffers if group.pin and b.is_fragment)


def on_fragment(kernel: KernelIR, helper: Helper, buffer: Buffer) -> Invoke:
    start = Address(buffer, (Const(0),) * len(buffer.shape))
    return Invoke(helper, (start,), (register_count(buffer, kernel),))


def _keeping_operands(kernel: KernelIR) -> Stmt:
    """An operand that a loop reads again and again must hold its registers until the loop ends."""

    def kept(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, For):
            return stmt
        operands = {
            buffer: node.group.keep
            for node in walk(stmt)
            if isinstance(node, Async) and node.group.keep
            for buffer in buffers_in(node)
            if buffer.is_fragment
        }
        written = buffers_written(stmt) if operands else ()
        return seq(
            [stmt, *(on_fragment(kernel, h, b) for b, h in operands.items() if b not in written)]
        )

    return rewrite(kernel.body, kept)


def emit_synchronization(kernel: KernelIR) -> KernelIR:
    def by(group: CommitGroup, call: Invoke) -> Stmt:
        return when(_is_leader(kernel), call) if group.by_leader else call

    def emitted(stmt: Stmt) -> Stmt:
        match stmt:
            case Async(group, body):
                pins = NOTHING if stmt.overlapped else pinned(kernel, group, buffers_in(body))
                begin = Invoke(group.begin) if group.begin else NOTHING
                commit = by(group, Invoke(group.commit)) if stmt.commits else NOTHING
                return seq([pins, begin, body, commit])
            case Wait(group, pending):
                note = Comment("One batch stays in flight; the one before it has left its stage.")
                call = by(group, Invoke(group.wait, (), (pending,)))
                notes = [note] if group.pin and pending == 1 else []
                return seq([*notes, call, pinned(kernel, group, stmt.registers)])
            case Barrier(reach):
                return kernel.threads.barrier(reach)
            case Fence(on_global):
                return Invoke(mbarrier.GLOBAL_PROXY_FENCE if on_global else mbarrier.PROXY_FENCE)
        return stmt

    return kernel.with_body(rewrite(kernel.body, emitted))
