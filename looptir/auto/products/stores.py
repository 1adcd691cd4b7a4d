"""A product's results on their way from registers to global memory."""

from __future__ import annotations

from looptir.auto.checking import ASSUME_ALIGNED
from looptir.auto.products.forms import has_aligned_rows
from looptir.auto.stages import estimate
from looptir.auto.work import Work
from looptir.ir import visit
from looptir.ir.expr import Var
from looptir.ir.stmt import Store
from looptir.schedule import BlockRV


def final_store(work: Work, out: BlockRV) -> Store:
    store = work.node(out).body
    assert isinstance(store, Store)
    return store


def _tile_axes(work: Work, out: BlockRV) -> tuple[Var, Var]:
    rows, columns = work.node(out).axes[-2:]
    return rows.var, columns.var


def can_go_through_shared(work: Work, out: BlockRV) -> bool:
    """Whether rows of the tile are aligned runs of an output that the epilogue does not read."""
    store, (_, columns) = final_store(work, out), _tile_axes(work, out)
    return (
        bool(store.indices)
        and columns in visit.variables(store.indices[-1])
        and store.buffer not in visit.buffers_read(store)
        and has_aligned_rows(store.buffer, work.allows(ASSUME_ALIGNED))
    )


def whole_run_bytes(work: Work, out: BlockRV) -> int:
    """Where a reshape cuts the tile's rows, the length of the pieces; 0 if nothing does."""
    store = final_store(work, out)
    if store.indices[-1] is _tile_axes(work, out)[1]:
        return 0
    return estimate(store.buffer.shape[-1]) * store.buffer.dtype.bytes


def stage_in_shared(work: Work, out: BlockRV) -> BlockRV:
    """Make `out` store the tile to shared memory as it lies. Returns the copy from there."""
    if final_store(work, out).indices[-2:] == _tile_axes(work, out):
        return work.sch.cache_write(out, 0, "shared")
    return work.sch.reindex_cache_write(out, 0, "shared", lambda *axes: axes)
