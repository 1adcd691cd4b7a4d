"""`compute_at`: a producer moves under a loop of its consumers.

`Move.of` checks where the two stand, and `_consumer_reads` and `_check_producer` the dataflow.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looptir.ir.analysis.access import Access
from looptir.ir.analysis.coverage import by_position, prove_covered
from looptir.ir.analysis.region import Box, Image, Span, bounding_spans, hull, invert
from looptir.ir.analysis.verdict import Proved
from looptir.ir.arith import Sum
from looptir.ir.expr import Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import statements
from looptir.ir.visit import buffers_read
from looptir.schedule.analysis import dataflow
from looptir.schedule.analysis.locate import Refusal
from looptir.schedule.analysis.tiles import TileNest, outer_guards, sharing_loops, trimmed
from looptir.schedule.primitives.compute.move import Move
from looptir.schedule.primitives.compute.selected_slices import with_selected_slices


def compute_at(
    func: PrimFunc,
    block: int,
    loop: Var,
    preserve_unit_loops: bool,
    index: int,
    ignore_selects: bool = False,
) -> PrimFunc:
    """Compute, in each iteration of `loop`, a box around what that iteration reads of `block`.

    Legal when the block defines its outputs, all their readers are under the loop, and its inputs
    stay the same between the two places.
    """
    move = Move.of(func, block, loop, forwards=True)
    reads = _consumer_reads(move)
    _check_producer(move, reads)
    selected: list[int] = []  # Each keeps its loop, which a stored trace may count on.
    while found := with_selected_slices(move, reads):
        selected.append(found[1])
        reads = _consumer_reads(move := Move.of(found[0], block, loop, forwards=True))
    if ignore_selects:
        stores = {id(access.stmt): access.site for access in move.flow.accesses if access.is_write}
        reads = [replace(read, site=stores.get(id(read.stmt), read.site)) for read in reads]
    image = move.instances()
    outputs = move.info.outputs
    shared = set.intersection(*(sharing_loops(buffer, move.target.loops) for buffer in outputs))
    running = shared.union(*(read.site.loop_vars[len(move.target.loops) :] for read in reads))
    box = _needed(move, reads, running, image)
    tile = TileNest.of_box(move.target, box, preserve_unit_loops, selected)
    if any(extent.terms for _, extent in tile.loops) and not shared:
        tile = _run_of_fused_loop(move, reads, running) or tile
    nest = tile.given(outer_guards(reads, running)).within_image(image).around(move.block)

    body = statements(move.loop.body)
    readers = (n for n, stmt in enumerate(body) if outputs.keys() & set(buffers_read(stmt)))
    return move.result(move.statements_with(nest, move.position(index, 0, next(readers))))


def _consumer_reads(move: Move) -> list[Access]:
    """The reads of the block's outputs by others, all of which must be under the loop."""
    func, loop = move.func, move.loop.var.name
    for buffer in move.info.outputs:
        if buffer in move.func.params:
            why = f"{move.name} writes the parameter {buffer.name}, all of which must be computed"
            instead = "use reverse_compute_at, or cache_write and then move the block"
            raise Refusal(move.block, why, instead)
        if name := dataflow.other_writer(func, buffer, move.block):
            why = f'"{name}" also writes {buffer.name}'
            raise Refusal(move.block, why, "move the block before splitting it in two")
        if name := dataflow.other_reader(func, buffer, move.block, move.loop.body):
            why = f'"{name}" reads {buffer.name}, but is not under {loop}'
            instead = f'move "{name}" under {loop} first, or choose a loop around all readers'
            raise Refusal(move.block, why, instead)
    found = [a for buffer in move.info.outputs for a in move.flow.touching(buffer)]
    if reads := move.under_loop(found):
        return reads
    why = f"nothing under {loop} reads what {move.name} writes"
    raise Refusal(move.loop, why, "choose a loop around one of its consumers")


def _check_producer(move: Move, reads: Sequence[Access]) -> None:
    flow, info = move.flow, move.info
    if reason := dataflow.impurity(info, flow.depth):
        why = f"{move.name} cannot be computed afresh: {reason}"
        raise Refusal(move.block, why, "move its consumer with reverse_compute_at")
    if not info.commutes and not info.ascends(flow.depth):
        why = f"the order of the updates in {move.name} matters, and new loops would change it"
        raise Refusal(move.block, why, "move its consumer with reverse_compute_at")
    move.check_old_nest()
    own = flow.of_block(move.block)
    for other, mine in dataflow.hazards([a for part in flow.parts[1:] for a in part], own):
        if other.is_write:
            why = f"an input would change before {move.name} has read it: {{}}"
            instead = f"cache_read {mine.buffer.name} first"
            dataflow.require(flow.before(other, mine), move.block, why, instead)
    # With no loop around both, what the block does not write is undefined wherever it stands.
    for read in reads if flow.depth else ():
        verdicts = [prove_covered(w, read, flow.depth) for w in flow.writes(read.buffer)]
        if not any(isinstance(verdict, Proved) for verdict in verdicts):
            why = f'"{read.block.name}" relies on an earlier iteration for {{}}'
            instead = "move the block before rolling its buffer"
            dataflow.require(verdicts[-1], move.block, why, instead)


def _needed(move: Move, reads: Sequence[Access], running: set[Var], image: Image) -> Box:
    """For each axis, a span around the values that produce what the reads get."""
    info, axes = move.info, move.block.axes
    spans: list[list[Span | None]] = [[] for _ in axes]
    for buffer, found in info.outputs.items():
        for write in (access for access in found if access.is_write):
            inverse = invert(write, info.running(write))
            for read in (access for access in reads if access.buffer is buffer):
                solved = inverse.at(read.indices, read.site.loop_ranges)
                values = [solved.get(axis.var, Sum()) for axis in axes]
                bounds = bounding_spans(values, read.site, running)
                for axis, needed, span in zip(axes, spans, bounds, strict=True):
                    needed.append(span if axis.var in solved else None)
    ranges = move.target.loop_ranges
    return tuple(
        trimmed(hull(needed, limit, ranges), limit, ranges)
        for needed, limit in zip(spans, image.box, strict=True)
    )


def _run_of_fused_loop(move: Move, reads: Sequence[Access], running: set[Var]) -> TileNest | None:
    """Copies of the reader's loops, where those cover a fixed run and the box would be symbolic."""
    info, read = move.info, reads[0]
    writes = [access for access in info.accesses if access.is_write]
    alike = all(r.indices == read.indices and r.site is read.site for r in reads)
    if len(writes) != 1 or not alike or by_position([read], running) is None:
        return None
    solved = invert(writes[0], info.running(writes[0])).at(read.indices, read.site.loop_ranges)
    if any(axis.var not in solved for axis in move.block.axes):
        return None
    tile = TileNest.mirroring(
        move.target, [solved[axis.var] for axis in move.block.axes], read.site
    )
    return tile if tile and not any(extent.terms for _, extent in tile.loops) else None
