"""A GEMM on Hopper: TMA, wgmma, a producer warpgroup, persistent thread blocks and clusters.

A dual GEMM is two of one input whose results meet in one epilogue, as in a gated MLP.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from looptir.auto.cost import wgmma_tiles
from looptir.auto.cost.gemm import Shape
from looptir.auto.cost.wgmma_tiles import WgmmaConfig
from looptir.auto.patterns.contraction import Factor, OperandMapping
from looptir.auto.patterns.operator import Operator, ceil_div, estimate
from looptir.auto.rules.fusion import second_gemm
from looptir.auto.rules.gemm import steps
from looptir.auto.rules.gemm.grouped import is_ragged, row_scatter
from looptir.auto.rules.gemm.options import (
    DUAL_GEMM,
    Operands,
    gemm_operands,
    operand_choices,
    timed_option,
)
from looptir.auto.rules.gemm.steps import Canonical
from looptir.auto.state import Option, State
from looptir.ir.dtype import FLOAT32
from looptir.ir.expr import Load, Var
from looptir.ir.layout import swizzle
from looptir.ir.lowered.limits import Limits
from looptir.schedule import BlockRV, LoopRV

_TMA_RANK = 5
_VARIED = 8  # how many of the best schedules come with variations, for the tuner


def wgmma_options(state: State, op: Operator) -> Iterator[Option]:
    for in_place in gemm_operands(state, op) if state.limits.has_wgmma else ():
        for operands in operand_choices(in_place, state.limits, in_place.shape.item_bytes != 2):
            usable = [c for c in _configs(state, operands) if _fits(state, operands, c)]
            if is_ragged(state, op):  # Any tile may be skipped, and its rows leave by threads.
                plain = (c for c in usable if c.cluster == (1, 1) and c.splits == 1)
                usable = [c for c in plain if not c.turns and not c.transposed]
            yield from _timed(state, [operands], usable)


def dual_gemm_options(state: State, op: Operator) -> Iterator[Option]:
    """Together they are one GEMM of twice the columns."""
    own = gemm_operands(state, op) if state.limits.has_wgmma else []
    if not own or not (other := second_gemm(state, own[0].mapping.contraction)):
        return
    first, second = own[0], gemm_operands(state, other.op)[0]
    mapping, a = first.mapping, first.mapping.contraction.a.value
    is_plain = isinstance(a, Load) and all(isinstance(index, Var) for index in a.indices)
    if not is_plain or mapping.is_fused or not op.is_constant((*mapping.m, *mapping.k)):
        return
    shape = replace(second.shape, n=2 * second.shape.n)
    pair = [replace(x, shape=shape, note=", two products in one") for x in (first, second)]

    def fits(c: WgmmaConfig) -> bool:
        half = replace(c, columns=c.columns // 2)
        # Each GEMM would pad the left operand for itself, and then they could not share it.
        is_whole = shape.m % c.tile[0] == 0 and shape.k * shape.item_bytes % (32 * c.depth) == 0
        in_panels = half.columns % (16 if shape.b_along_k else 64) == 0
        is_simple = is_whole and in_panels and c.splits == 1 and not c.transposed
        return is_simple and all(_fits(state, operands, half) for operands in pair)

    for option in _timed(state, pair, filter(fits, _configs(state, pair[0]))):
        yield replace(option, rule="dual GEMM", tier=DUAL_GEMM)


def _configs(state: State, operands: Operands) -> Sequence[WgmmaConfig]:
    dtype, shape = operands.mapping.contraction.a.dtype, operands.shape
    intrinsic = "wgmma.tf32" if dtype == FLOAT32 else "wgmma"
    if dtype.is_fp8 and state.allows("allow_fast_fp8_sums"):
        intrinsic = "wgmma.fast"
    return _listed(shape, state.limits, intrinsic, dtype.is_fp8 and intrinsic == "wgmma")


@lru_cache(16)  # Storing an operand first seldom changes the shape.
def _listed(shape: Shape, limits: Limits, intrinsic: str, promotes: bool) -> Sequence[WgmmaConfig]:
    return tuple(wgmma_tiles.configs(shape, limits, intrinsic, promotes))


def _fits(state: State, operands: Operands, c: WgmmaConfig) -> bool:
    sides = (c.columns, c.rows) if c.transposed else (c.rows, c.columns)
    mapping, depth = operands.mapping, c.depth * 32 // operands.shape.item_bytes
    both = zip(mapping.contraction.factors, operands.stagings, sides, strict=True)
    return (c.splits == 1 or mapping.op.is_constant(mapping.k)) and all(
        staging.is_stored or tma_can_read(mapping, factor, (side, depth), state.assumes_aligned)
        for factor, staging, side in both
    )


@lru_cache(64)  # Hundreds of schedules share a few tiles.
def tma_can_read(
    mapping: OperandMapping, factor: Factor, tile: tuple[int, int], is_aligned: bool
) -> bool:
    if factor.is_window and (len(mapping.k) > 1 or not mapping.runs_along_k(factor)):
        return False
    return (
        factor.load is not None
        and len(factor.load.indices) <= _TMA_RANK
        and (factor.dtype.bytes == 2 or mapping.runs_along_k(factor))
        and mapping.has_tma_boxes(factor, tile)
        and mapping.run_bytes(factor, is_aligned) == 16
    )


def _timed(state: State, parts: list[Operands], configs: Iterable[WgmmaConfig]) -> Iterator[Option]:
    operands = parts[0]
    shape, sms, costs = operands.shape, state.limits.sm_count, wgmma_tiles.Costs()
    times = {c: wgmma_tiles.predicted_microseconds(shape, c, sms, costs) for c in configs}
    for rank, best in enumerate(sorted(times, key=times.__getitem__)):
        for text, c, share in _variations(best) if rank < _VARIED else [("", best, 1)]:
            yield timed_option(
                state,
                f"wgmma{operands.note}, {c.panels}, {c.splits > 1}",
                f"{c.intrinsic}, {c}{text}{operands.note}",
                times[best] * share + operands.microseconds,
                wgmma_tiles.count_tiles(shape, c),
                partial(_schedule, parts=parts, c=c),
            )


def _variations(c: WgmmaConfig) -> Iterator[tuple[str, WgmmaConfig, float]]:
    """What the model does not tell apart, each with a guess at its time."""
    yield "", c, 1
    for group in (c.group * 2, ceil_div(c.group, 2), 1):
        yield f", tiles in groups of {group}", replace(c, group=group), 1.03
    if c.cluster != (1, 1):
        yield "", replace(c, cluster=c.cluster[::-1], group=c.group * 2), 1.02
    if c.stages > 3:
        yield "", replace(c, stages=c.stages - 1), 1.04
    yield "", replace(c, streamed=not c.streamed), 1.06
    yield ", stored from registers", replace(c, panels=0), 1.08


def _schedule(state: State, parts: list[Operands], c: WgmmaConfig) -> BlockRV:
    """Two parts make a dual GEMM, which shares the tile and the left operand."""
    mappings, stagings = [part.mapping for part in parts], parts[0].stagings
    sch, step, (down, across) = state.sch, 32 // parts[0].shape.item_bytes, c.cluster
    c = replace(c, columns=c.columns // len(mappings))
    gemms, tiled = [], []
    for mapping in mappings:
        p = steps.canonical(
            state, mapping, (*c.tile, c.depth * step), stagings, "fragment", c.splits
        )
        gemms.append(p)
        tiled.append(_tile(state, p, c, step))
        if mapping is not mappings[-1]:
            sch.compute_inline(p.out)
    ragged = row_scatter(state, state.output(p.out)) is not None
    by_tma = (c.panels > 0 or ragged) and steps.can_go_through_shared(state, p.out)
    by_tma = by_tma and steps.whole_run_bytes(state, p.out) % 32 == 0
    loops = tiled[0][0]
    if len(mappings) > 1:
        sch.merge(*(loops[-1] for loops, _ in tiled))
        loops = sch.get_loops(p.block)[: len(loops)]
    *grid, ci, cj, wg, ko = loops
    # While the tile loops are plain, it is easy to see that they cover a symbolic size.
    sch.reverse_compute_at(p.out, wg, preserve_unit_loops=True)
    panels = in_panels(state, p.out) if by_tma else None
    tiles = steps.tile_loop(state, mappings[0], grid, c.group, c.transposed, ragged)
    rank = sch.fuse(ci, cj)

    # Persistent thread blocks: each takes every `clusters`-th tile.
    clusters = steps.persistent_count(
        state, tiles, max(state.limits.sm_count // (down * across), 1)
    )
    wave, ping_pong, sm = sch.split(tiles, [None, c.warpgroups if c.turns else 1, clusters])
    sch.reorder(sm, rank, wave, ping_pong)
    sch.bind(rank, "cluster.x")
    sch.bind(ping_pong if c.turns else wg, "warpgroup", turns=c.turns)

    for sharers, operand in ((gemms, 0), *(([each], 1) for each in gemms)):
        copy = steps.load_tile(state, sharers, operand, "shared", ko)
        span = min(32 * c.depth, 128) if stagings[operand].along_k else 128
        sch.set_layout(copy, ("write", 0), swizzle(span))
        if c.streamed:
            sch.annotate(copy, "l2_evict", "first")
        sch.tensorize(sch.get_loops(copy)[-2], "tma.load")
    for each in gemms:
        sch.decompose_reduction(each.block, ko)
    for _, instruction in tiled:
        sch.tensorize(instruction, c.intrinsic)
    if panels is not None:
        panel, rows, store = panels
        sch.distribute(rows)
        if ragged:  # TMA would not stop at the end of a group.
            sch.distribute(sch.get_loops(store)[-2])
        else:
            sch.tensorize(sch.get_loops(store)[-2], "tma.store")
            sch.pipeline(panel, c.panels)
    sch.pipeline(ko, c.stages)
    if c.specialize:
        sch.specialize(ko)
    sch.bind(sm, "blockIdx.x")  # Last, since every later step would prove it legal again.
    if ragged:
        sch.hoist_condition(wave)
    return p.block


def _tile(state: State, p: Canonical, c: WgmmaConfig, step: int) -> tuple[list[LoopRV], LoopRV]:
    """The loops down to that over the pipeline's stages, and the outermost of one instruction's."""
    sch, (i, j) = state.sch, (p.j, p.i) if c.transposed else (p.i, p.j)
    sharing = 1 if c.turns else c.warpgroups
    row, ci, wg, ii, i = sch.split(i, [None, c.cluster[0], sharing, c.rows // sharing // 64, 64])
    col, cj, j = sch.split(j, [None, c.cluster[1], c.columns])
    ko, ki, k = sch.split(p.k, [None, c.depth, step])
    sch.reorder(row, col, ci, cj, wg, *p.outer_k, ko, ki, ii, i, j, k)
    return [*p.outer, row, col, ci, cj, wg, state.fuse([*p.outer_k, ko])], i


def in_panels(state: State, out: BlockRV) -> tuple[LoopRV, LoopRV, BlockRV]:
    """Pass a warpgroup's results through shared memory, in panels up to 128 bytes wide.

    Returns the loops over the panels and over a panel's rows, and the copy to global memory.
    """
    sch, size = state.sch, state.output(out).dtype.bytes
    rows, cols = sch.get_loops(out)[-2:]
    height, width = (estimate(sch.get(loop).extent) for loop in (rows, cols))
    span = max(math.gcd(width * size, steps.whole_run_bytes(state, out), 128), 32)
    band, rows = sch.split(rows, [None, min(height, 64)])
    panel, cols = sch.split(cols, [None, span // size])
    sch.reorder(band, panel, rows, cols)
    panel = sch.fuse(band, panel)
    store = steps.stage_in_shared(state, out)
    sch.reverse_compute_at(store, panel, preserve_unit_loops=True)
    sch.set_layout(out, ("write", 0), swizzle(span))
    return panel, rows, store
