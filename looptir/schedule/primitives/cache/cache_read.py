"""`cache_read`: a new block copies to another scope, and the readers read there."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from looptir.ir.analysis.access import Access, Site
from looptir.ir.analysis.coverage import prove_written
from looptir.ir.analysis.region import bounding_box, exact_image, whole
from looptir.ir.analysis.verdict import Proved, Refuted, reworded
from looptir.ir.expr import Buffer
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Block, Store
from looptir.ir.visit import buffers_read, buffers_written
from looptir.schedule.analysis.locate import Located, Refusal, find_block
from looptir.schedule.analysis.nest_index import accesses_to, changed_at
from looptir.schedule.analysis.tiles import (
    TileNest,
    copy_block,
    outer_guards,
    sharing_loops,
    trimmed,
)
from looptir.schedule.primitives.cache import placement
from looptir.schedule.primitives.cache.placement import Blocks, Placement


def cache_read(
    func: PrimFunc, block: int, buffer: Buffer, scope: str, consumers: Sequence[int] | None
) -> tuple[PrimFunc, int]:
    """Copy a box around what the readers of `buffer` get into `scope`, and read it from there.

    The copy goes to the outermost place at which it sees the values that they would.
    """
    found = placement.inner_block(func, block)
    node, cache = found.node, placement.new_cache(func, buffer, scope, found.node)
    readers = placement.listed_readers(func, consumers or (), buffer) or _co_readers(found, buffer)
    copy = copy_block(cache.name, buffer, cache)
    uids = placement.uids_of(readers)
    try:
        place, reads = placement.place_before(readers, buffer)
    except Refusal as stale:
        return _behind_the_writer(readers, buffer, cache, copy, stale), copy.uid
    stmts = [placement.switched(s, uids, buffer, cache, stores=False) for s in place.flow.stmts]

    def cached(tile: TileNest) -> PrimFunc:
        return place.replaced_by([tile.around(copy), *stmts], cache)

    instead = "use reindex_cache_read, or cache before moving the producer into these loops"
    return copying_in(place, reads, cache, cached, node, instead), copy.uid


def _behind_the_writer(
    readers: Blocks, buffer: Buffer, cache: Buffer, copy: Block, stale: Refusal
) -> PrimFunc:
    """Some readers share the only writer's loops and some come later, so the copy follows it."""
    func, uids = readers[0].func, placement.uids_of(readers)
    writes = [access for access in accesses_to(func, [buffer]) if access.is_write]
    writers = {write.block.uid for write in writes}
    is_read_there = any(buffer in buffers_written(reader.node) for reader in readers)
    if buffer in func.params or len(writers) != 1 or func.body.uid in writers or is_read_there:
        raise stale
    try:
        place, tile = placement.place_after([find_block(func, *writers)], [], buffer)
    except Refusal:
        raise stale from None
    copied = place.replaced_by([*place.flow.stmts, tile.around(copy)], cache)
    switch = partial(placement.switched, uids=uids, old=buffer, new=cache, stores=False)
    return changed_at(copied, buffer, switch)


def copying_in(
    place: Placement,
    found: Sequence[Access],
    cache: Buffer,
    cached: Callable[[TileNest], PrimFunc],
    at: Block,
    instead: str,
) -> PrimFunc:
    """`cached` of a tile that holds what `found` need, and no element that is still unwritten."""
    buffer = found[0].buffer
    undecided, verdict = None, None
    for tile in _tiles_around(place, found, cache):
        func = cached(tile)
        if buffer in func.params:
            return func
        touching = accesses_to(func, [buffer])
        read = next(a for a in touching if isinstance(a.stmt, Store) and a.stmt.buffer is cache)
        verdict = prove_written(read, touching)
        if isinstance(verdict, Proved):
            return func
        if not isinstance(verdict, Refuted):
            undecided = undecided or func
    # No value depends on a surplus element, so only a witness is a reason to refuse.
    if undecided is None:
        assert isinstance(verdict, Refuted)
        raise Refusal(at, reworded(verdict, "in the copy to the cache, {}"), instead)
    return undecided


def _tiles_around(place: Placement, found: Sequence[Access], cache: Buffer) -> Iterator[TileNest]:
    """A box; the part of it that is ever written; exactly what is touched."""
    box = _box_tile(place.parent.func, place.flow.site, found, cache)
    yield box
    writes = [a for a in accesses_to(place.parent.func, [found[0].buffer]) if a.is_write]
    if len(writes) == 1:
        [write] = writes
        if image := exact_image(write.indices, write.site, write.site.loop_vars):
            yield box.within_image(image)
    if tile := placement.exact_tile(place.flow, found):
        yield tile


def _co_readers(found: Located[Block], buffer: Buffer) -> Blocks:
    """The block, and the readers in its scope with no write of the buffer between it and them."""
    run: list[Located[Block]] = []
    is_past = False
    for other in placement.scope_of([found]).blocks(buffer):
        holds = any(stmt is other.node for stmt in found.path)
        if buffer in buffers_written(other.node):
            if holds:
                return [found]
            if is_past:
                break
            run = []
        elif holds or buffer in buffers_read(other.node):
            run.append(other)
            is_past |= holds
    return run


def _box_tile(func: PrimFunc, site: Site, reads: Sequence[Access], cache: Buffer) -> TileNest:
    buffer, ranges = reads[0].buffer, site.loop_ranges
    running = set().union(*(read.site.loop_vars[len(site.loops) :] for read in reads))
    # Threads share the new copy too, unless each has only written its own part of the source.
    if shared := sharing_loops(cache, site.loops) & sharing_loops(buffer, site.loops):
        writes = [access for access in accesses_to(func, [buffer]) if access.is_write]
        running |= shared.difference(*(write.variables for write in writes))
    limits = whole(buffer, ranges)
    ever = bounding_box(reads, running.union(site.loop_vars))
    box = bounding_box(reads, running)
    for bounds in (limits, ever):
        box = tuple(trimmed(span, limit, ranges) for span, limit in zip(box, bounds, strict=True))
    tile = TileNest.of_box(site, box, keep_unit_loops=True).given(outer_guards(reads, running))
    return tile.within(limits).within(ever)
