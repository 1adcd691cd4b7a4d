"""`cache_write`: a block writes to another scope, and a new block copies back."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from looptir.ir.analysis.access import Access, Site, common_loops
from looptir.ir.analysis.block_info import BlockInfo
from looptir.ir.analysis.coverage import prove_covered
from looptir.ir.analysis.dependence import agreement
from looptir.ir.analysis.verdict import Proved, Unknown
from looptir.ir.expr import Buffer
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Block, Stmt
from looptir.ir.visit import buffers_read, buffers_written
from looptir.schedule.analysis.dataflow import Dataflow, other_writer
from looptir.schedule.analysis.locate import Located, Refusal, position_of
from looptir.schedule.analysis.nest_index import changed_at, root_with
from looptir.schedule.analysis.tiles import copy_block
from looptir.schedule.primitives.cache import placement
from looptir.schedule.primitives.cache.placement import Blocks


def cache_write(
    func: PrimFunc, block: int, buffer: Buffer, scope: str, consumers: Sequence[int] | None
) -> tuple[PrimFunc, int]:
    """Make the block write a buffer in `scope`, and copy back exactly the elements that it wrote.

    An init that was split off the block goes to the cache too, and `consumers` read it there. The
    copy goes to the outermost place at which nothing else has missed the values.
    """
    found = placement.inner_block(func, block)
    node, cache = found.node, placement.new_cache(func, buffer, scope, found.node)
    writers = _writing_group(found, buffer)
    readers = placement.listed_readers(func, [x for x in consumers or () if x != block], buffer)
    for reader in (b.node for b in readers if b.node.uid not in placement.uids_of(writers)):
        if buffer in buffers_written(reader):
            why = f"a listed consumer writes {buffer.name} too"
            raise Refusal(reader, why, "leave it out of consumer_blocks")
    uids = placement.uids_of([*writers, *readers])
    _check_fed(func, [*writers, *readers], buffer, node)
    place, tile = placement.place_after(writers, readers, buffer)
    copy = copy_block(cache.name, cache, buffer)
    cached = place.replaced_by([*place.flow.stmts, tile.around(copy)], cache)
    switch = partial(placement.switched, uids=uids, old=buffer, new=cache, stores=True)
    return changed_at(cached, buffer, switch), copy.uid


def needs_old_value(found: Located[Block], buffer: Buffer) -> bool:
    block, info = found.node, BlockInfo(found.node, found.site)
    if buffer not in info.outputs or buffer not in buffers_read(block):
        return False
    if block.init is not None:
        if not info.starts_from_zero(info.reduction_depth):
            return True
        # Another block may change the running result between two updates.
        reducing = info.site.loops[info.reduction_depth :]
        if reducing and other_writer(reducing[0], buffer, block):
            return True
    return bool(info.old_value_reads(buffer))


def _writing_group(found: Located[Block], buffer: Buffer) -> Blocks:
    """The block, after the earlier writers back to the one that starts its elements off."""
    group: Blocks = []
    for writer in itertools.chain([found], _earlier_writers(found, buffer)):
        group = [writer, *group]
        if not needs_old_value(writer, buffer):
            return group
    why = f'"{found.node.name}" builds on what {buffer.name} held before, which a new buffer lacks'
    raise Refusal(found.node, why, "use cache_inplace, which copies the old values in")


def _earlier_writers(found: Located[Block], buffer: Buffer) -> Iterator[Located[Block]]:
    """Latest first, in the block's scope and then in those around it."""
    while len(found.path) > 1:
        blocks = list(found.scope.blocks(buffer))
        earlier = blocks[: position_of([each.node for each in blocks], found.node)]
        yield from (each for each in reversed(earlier) if buffer in buffers_written(each.node))
        found = found.scope


def _check_fed(func: PrimFunc, blocks: Blocks, buffer: Buffer, at: Stmt) -> None:
    """Every read that switches to the cache must get a value that was written to the cache."""
    uids, readers = placement.uids_of(blocks), (b for b in blocks if buffer in buffers_read(b.node))
    needy = [
        b for b in readers if buffer not in buffers_written(b.node) or needs_old_value(b, buffer)
    ]
    if not needy:
        return
    flow = Dataflow([root_with(func, buffer)], Site.of(func))
    writes = flow.writes(buffer)
    for read in flow.touching(buffer):
        if not read.is_write and placement.belongs(read, placement.uids_of(needy)):
            sources = [w for w in writes if placement.belongs(w, uids) and flow.precedes(w, read)]
            uncached = [write for write in writes if not placement.belongs(write, uids)]
            if not any(_feeds(flow, source, read, uncached) for source in sources):
                why = f'"{read.block.name}" may read a value of {buffer.name} that is not cached'
                raise Refusal(at, Unknown(why), "use cache_inplace, or list fewer consumer_blocks")


def _feeds(flow: Dataflow, source: Access, read: Access, uncached: Sequence[Access]) -> bool:
    """Whether `source` fills what `read` gets, with none of the other writes in between."""
    depth = len(common_loops([source, read]))
    for other in uncached:
        between = flow.precedes(source, other) and flow.precedes(other, read)
        nested = max(len(common_loops([other, source])), len(common_loops([other, read]))) > depth
        if (between or nested) and not agreement(other, read).impossible:
            return False
    return isinstance(prove_covered(source, read, depth), Proved)
