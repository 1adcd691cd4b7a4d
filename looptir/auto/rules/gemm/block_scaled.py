"""An fp8 GEMM whose operands have a scale for each run of k, on Hopper.

wgmma sums one run, which is one pipeline stage. Ordinary float32 arithmetic scales that, and adds
it to the results.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from looptir.auto.cost import wgmma_tiles
from looptir.auto.cost.gemm import Shape
from looptir.auto.cost.wgmma_tiles import WgmmaConfig
from looptir.auto.patterns.contraction import has_aligned_rows
from looptir.auto.patterns.operator import Operator
from looptir.auto.rules.fusion import fold_epilogue, fold_prologue
from looptir.auto.rules.gemm import steps
from looptir.auto.rules.gemm.options import timed_option
from looptir.auto.rules.gemm.wgmma import in_panels
from looptir.auto.state import Option, State
from looptir.intrin.tensor_core.fragments import accumulator_layout
from looptir.ir import visit
from looptir.ir.analysis.gemm import unwidened
from looptir.ir.dtype import FLOAT32
from looptir.ir.expr import Load
from looptir.ir.layout import swizzle
from looptir.schedule import BlockRV
from looptir.schedule.primitives.reduction.hoist_scales import scaled_term

_RUN = 128
# A thread holds its results, and one run's sums for 64 of its warpgroup's rows.
_CONFIGS = (
    WgmmaConfig(256, 128, stages=4),
    WgmmaConfig(256, 128, stages=4, cluster=(1, 2)),
    WgmmaConfig(128, 128, stages=6, group=16),
    WgmmaConfig(128, 128, stages=6, cluster=(2, 1)),
    WgmmaConfig(64, 128, stages=8, warpgroups=1, group=32),
)


def block_scaled_options(state: State, op: Operator) -> Iterator[Option]:
    term = scaled_term(op.block, _RUN) if state.limits.has_wgmma else None
    if term is None or len(op.spatial) != 2 or op.output.dtype != FLOAT32:
        return
    codes = [x for x in map(unwidened, term.factors) if isinstance(x, Load) and x.dtype.is_fp8]
    rows = {x.indices for x in codes if has_aligned_rows(x.buffer, state.assumes_aligned)}
    if len(term.factors) != 2 or rows != {(axis, *op.reduced) for axis in op.spatial}:
        return
    m, n, k = (op.size([axis]) for axis in (*op.spatial, *op.reduced))
    shape, sms = Shape(m, n, k, item_bytes=1), state.limits.sm_count
    for c in (c for c in _CONFIGS if max(c.cluster) <= sms):
        time = wgmma_tiles.predicted_microseconds(shape, c, sms, wgmma_tiles.Costs())
        text, tiles = f"wgmma, {c}, scaled after each stage", wgmma_tiles.count_tiles(shape, c)
        apply = partial(_schedule, op=op, c=c)
        yield timed_option(state, f"block-scaled, {c.rows}", text, time, tiles, apply)


def _schedule(state: State, op: Operator, c: WgmmaConfig) -> BlockRV:
    sch, total, before = state.sch, state.handle(op.block), state.uids()
    tile = dict(zip(op.spatial, c.tile, strict=True))
    sch.pad_einsum(total, [tile.get(axis, 1) for axis in op.extents])
    padding = state.uids() - before
    out = steps.copy_of_results(state, total, op.output, "fragment")
    fold_epilogue(state, out)
    run = state.adopt(sch.hoist_scales(total, _RUN))
    sch.set_scope(run, 0, "fragment")
    sums, op = state.output(run), state.operator(total)

    i, j, ko = state.loops(op, [*op.spatial, *op.reduced])
    (down, across), slices = c.cluster, c.rows // c.warpgroups // 64
    row, ci, wg, ii, i = sch.split(i, [None, down, c.warpgroups, slices, 64])
    col, cj, j = sch.split(j, [None, across, c.columns])
    sch.reorder(row, col, ci, cj, wg, ko, ii, i, j)
    sch.compute_at(run, ii)
    sch.reverse_compute_at(out, wg, preserve_unit_loops=True)
    by_tma = steps.can_go_through_shared(state, out) and steps.whole_run_bytes(state, out) % 32 == 0
    panels = in_panels(state, out) if by_tma else None
    tiles = sch.rasterize(row, col, c.group)
    rank, most = sch.fuse(ci, cj), state.limits.sm_count // (down * across)
    wave, sm = sch.split(tiles, [None, steps.persistent_count(state, tiles, most)])
    sch.reorder(sm, rank, wave)
    sch.bind(rank, "cluster.x")
    sch.bind(wg, "warpgroup")

    for buffer in visit.block_reads(state.node(run)):
        if buffer is not sums:
            copy = state.cache_read([run], buffer, "shared")
            sch.compute_at(copy, ko)
            fold_prologue(state, copy, padding)
            sch.set_layout(copy, ("write", 0), swizzle(128))
            sch.tensorize(sch.get_loops(copy)[-2], "tma.load")
    # The scales are on their way while wgmma runs.
    for load in (x for x in op.loads if x.buffer is not sums):
        copy = state.cache_read(
            [total], load.buffer, "fragment" if op.spatial[0] in op.axes_of(load) else "local"
        )
        sch.compute_at(copy, ii, index=0)
        fold_prologue(state, copy, padding)
    sch.set_layout(total, ("write", 0), accumulator_layout(64, c.columns, warps=4))
    *_, m, n, k = sch.get_loops(run)
    ki, k = sch.split(k, [None, 32])
    sch.reorder(ki, m, n, k)
    sch.decompose_reduction(run, ki)
    sch.decompose_reduction(total, ko)
    sch.tensorize(m, "wgmma.fast")
    if panels is not None:
        panel, rows, store = panels
        sch.distribute(rows)
        sch.tensorize(sch.get_loops(store)[-2], "tma.store")
        sch.pipeline(panel, c.panels)
    sch.pipeline(ko, c.stages)
    sch.specialize(ko)
    sch.bind(sm, "blockIdx.x")
    return total
