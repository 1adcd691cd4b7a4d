"""A chain on Hopper. Each warpgroup keeps 64 rows in registers, and a producer streams the keys."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from looptir.auto.cost import chain_tiles
from looptir.auto.cost.chain_tiles import ChainConfig
from looptir.auto.cost.gemm import LAUNCH, rates_of
from looptir.auto.patterns.chain import DEEPEST, Chain, Operand
from looptir.auto.patterns.operator import ceil_div, estimate
from looptir.auto.rules.chain import tensor_cores
from looptir.auto.rules.chain.fuse import HEADROOM, Fused, Tiling, fuse, own_loops
from looptir.auto.rules.fusion import fold_prologue
from looptir.auto.rules.gemm import steps
from looptir.auto.rules.gemm.options import timed_option
from looptir.auto.rules.gemm.steps import Staging
from looptir.auto.rules.gemm.wgmma import in_panels, tma_can_read
from looptir.auto.state import Option, State, accepted
from looptir.ir import visit
from looptir.ir.dtype import DType
from looptir.ir.expr import Buffer, Const
from looptir.schedule import BlockRV, LoopRV

_VARIED = 4  # how many of the best schedules come with variations, for the tuner
_MOST_OFFERED = 40


def wgmma_options(state: State, chain: Chain) -> Iterator[Option]:
    limits = state.limits
    if not limits.has_wgmma or chain.depth > DEEPEST:
        return
    if not tensor_cores.suits_tensor_cores(state, chain):
        return
    shape = tensor_cores.shape_of(chain)
    found = dict.fromkeys(chain_tiles.configs(shape, limits, chain.can_fold_group))
    if not isinstance(chain.extent(chain.key), Const):
        found = {c: None for c in found if c.parts == 1}
    if pages := chain.page_sizes:
        found = dict.fromkeys(x for c in found for x in _in_whole_boxes(c, pages, shape.keys))
    times = {c: chain_tiles.predicted_microseconds(shape, c, limits) for c in found}
    for rank, best in enumerate(sorted(times, key=times.__getitem__)[:_MOST_OFFERED]):
        for c, share in _variations(best) if rank < _VARIED else [(best, 1.0)]:
            stagings = _stagings(state, chain, c)
            stored = [x for x, staging in stagings.items() if staging.is_stored]
            sizes = (x.mapping.op.size(x.factor.axes) * x.dtype.bytes for x in stored)
            time = times[best] * share + sum(LAUNCH + 2 * n / rates_of(limits).dram for n in sizes)
            option = timed_option(
                state,
                f"chain on wgmma, {c.panels > 0}, {c.parts > 1}, {c.folds_group}",
                f"wgmma, {c}",
                time,
                chain_tiles.count_tiles(shape, c),
                partial(schedule, chain=chain, c=c),
            )
            yield replace(option, levels=None, tier="")


def _variations(c: ChainConfig) -> Iterator[tuple[ChainConfig, float]]:
    """What the model does not tell apart, each with a guess at its time."""
    yield c, 1
    if c.warpgroups > 1:
        yield replace(c, ping_pong=not c.ping_pong), 1.03
    if c.panels:
        yield replace(c, panels=0), 1.05


def _in_whole_boxes(c: ChainConfig, pages: list[int], keys: int) -> Iterator[ChainConfig]:
    """A page is a box, of whole swizzles. TMA stops only at an edge, so no key may be padding."""
    if keys % c.keys == 0 and all(n % 8 == 0 and not (n % c.keys and c.keys % n) for n in pages):
        yield replace(c, parts=max(n for n in range(1, c.parts + 1) if keys // c.keys % n == 0))


def by_tma(state: State, operand: Operand, side: int) -> bool:
    if operand.gather:
        is_rows = operand.factor is operand.mapping.contraction.a
        return not is_rows or operand.mapping.op.size(operand.mapping.m) % side == 0
    is_plain = operand.is_plain(state.assumes_aligned)
    return is_plain and tma_can_read(
        operand.mapping, operand.factor, (side, 16), state.assumes_aligned
    )


def _stagings(state: State, chain: Chain, c: ChainConfig) -> dict[Operand, Staging]:
    """What TMA cannot stream is stored first. Threads load the rows that it cannot."""
    stagings = {}
    for each in chain.scores:
        is_narrow = each.resident.dtype.bytes == 1  # wgmma transposes only 16 bits.
        stagings[each.resident] = Staging(each.resident.along_k or is_narrow)
    for operand in (x for x in chain.operands if x not in stagings):
        is_stored = not by_tma(state, operand, c.keys)
        stagings[operand] = Staging(operand.along_k or operand.dtype.bytes == 1, is_stored)
    return stagings


def schedule(state: State, chain: Chain, c: ChainConfig) -> BlockRV:
    sch = state.sch
    tiling = Tiling(
        rows=(c.cluster, c.warpgroups, 64),
        keys=c.keys,
        depth_multiple=32 // tensor_cores.narrowest_bytes(chain),
        width_multiple=16,
        headroom=HEADROOM if chain.gemm_sinks else 1,
        folds_group=c.folds_group,
        parts=c.parts,
        starts_scores=True,
        stagings=_stagings(state, chain, c),
    )
    fused = fuse(state, chain, tiling)
    (row, rank, group), step = fused.rows, fused.step
    assert step is not None
    tensor_cores.keep_in_registers(state, fused, group)
    outputs = [_in_panels(state, fused, block, c.panels) for block in fused.outputs]
    if c.zigzag:
        sch.zigzag(row)
    period = estimate(sch.get(row).extent)
    tiles = state.fuse([*filter(None, [fused.part]), *fused.batch, row])
    count = ceil_div(steps.persistent_count(state, tiles, 1 << 30), 1 + c.zigzag)
    grid = min(count, max(state.limits.sm_count // c.cluster, 1))
    if chain.has_index_mask and grid < count and not (c.zigzag and period % 2 == 0):
        # Tiles differ in length, so each thread block must meet them all in turn.
        grid = next(n for n in range(grid, 0, -1) if math.gcd(n, period) == 1)
    wave, sm, *pair = sch.split(tiles, [None, grid, *[2] * c.zigzag])
    sch.reorder(sm, rank, wave, *pair)
    tile = pair[0] if pair else wave
    sch.bind(rank, "cluster.x")
    sch.bind(group, "warpgroup")
    is_fed = False
    operands = {g.resident: x.resident for g, x in zip(fused.scores, chain.scores, strict=True)}
    for buffer, gemms in fused.resident.items():
        is_box = not c.folds_group and by_tma(state, operands[buffer], 64 * c.warpgroups)
        _load_rows(state, fused, gemms, buffer, (tile if is_box else None, group), c)
        is_fed |= is_box
    for buffer, readers in reversed(fused.streamed.items()):
        copy, rows = tensor_cores.load_shared(state, fused, readers, buffer, step)
        if c.streamed:
            sch.annotate(copy, "l2_evict", "first")
        sch.tensorize(rows, "tma.load")
    _load_key_vectors(state, fused, step)
    for gemm, scores in zip(fused.scores, chain.scores, strict=True):
        dtype = scores.resident.dtype
        is_short = dtype.is_fp8 and estimate(scores.depth) <= 128  # One group is all of its sum.
        _tensorize(state, gemm.block, dtype, "wgmma.fast" if is_short else "wgmma")
    for sink in fused.sinks:
        _tensorize(state, sink.block, state.output(sink.weights).dtype, "wgmma")
    for panel, rows, store in filter(None, outputs):
        sch.distribute(rows)
        sch.tensorize(sch.get_loops(store)[-2], "tma.store")
        sch.pipeline(panel, c.panels)
    for loop, stages in [(step, c.stages), *[(tile, c.resident_stages)] * is_fed]:
        sch.pipeline(loop, stages)
        sch.specialize(loop)
    if c.ping_pong:
        sch.ping_pong(step)
    has_waves = sch.get(wave).extent != 1
    if has_waves and chain.has_lengths:  # A tile past the last has no length to read.
        accepted(sch.narrow, wave)
    tensor_cores.finish(state, chain, fused, group)
    if has_waves and not chain.has_lengths:
        accepted(sch.narrow, wave)
    for sink in reversed(fused.sinks) if c.rotated else ():
        sch.rotate(sink.block, fused.scores[-1].block)
    sch.bind(sm, "blockIdx.x")  # Last, since every later step would prove it legal again.
    return fused.scores[0].block


def _in_panels(
    state: State, fused: Fused, block: BlockRV, panels: int
) -> tuple[LoopRV, LoopRV, BlockRV] | None:
    is_tile = len(own_loops(state, fused, block)) == 2
    if not (panels and is_tile and steps.can_go_through_shared(state, block)):
        return None
    # TMA drops the padded rows only at the end of a dimension.
    node, rows = state.node(block), state.sch.get_loops(block)[-2].var
    axes = (axis.var for axis in node.axes if rows in visit.variables(axis.value))
    is_box = any(axis in visit.own_exprs(node.body) for axis in axes)
    return (
        in_panels(state, block)
        if is_box and steps.whole_run_bytes(state, block) % 32 == 0
        else None
    )


def _load_rows(
    state: State,
    fused: Fused,
    readers: list[BlockRV],
    buffer: Buffer,
    loops: tuple[LoopRV | None, LoopRV],
    c: ChainConfig,
) -> None:
    """By TMA under the first of `loops`, or without that by the threads of the second."""
    sch, (tile, group) = state.sch, loops
    if c.in_registers:
        readers = [state.cache_read(readers, buffer, "fragment")]
        sch.compute_at(readers[0], group)
    if tile is not None:
        sch.tensorize(tensor_cores.load_shared(state, fused, readers, buffer, tile)[1], "tma.load")
    elif c.in_registers:
        fold_prologue(state, readers[0], fused.helpers)
    else:
        sch.distribute(tensor_cores.load_shared(state, fused, readers, buffer, group)[1])


def _load_key_vectors(state: State, fused: Fused, step: LoopRV) -> None:
    """From global memory, each step would wait for them."""
    for buffer, readers in tensor_cores.side_inputs(state, fused, along_keys=True).items():
        has_fixed_pitch = len(buffer.shape) < 2 or isinstance(buffer.shape[-1], Const)
        if not (has_fixed_pitch or state.assumes_aligned):  # TMA would refuse some lengths.
            continue
        trial = state.fork()
        if accepted(trial.sch.tensorize, _staged(trial, readers, buffer, step), "tma.load"):
            state.sch.tensorize(_staged(state, readers, buffer, step), "tma.load")


def _staged(state: State, readers: list[BlockRV], buffer: Buffer, step: LoopRV) -> LoopRV:
    """The loop of a vector's copy to shared memory."""
    copy = state.cache_read(readers, buffer, "shared")
    state.sch.compute_at(copy, step, index=0)
    return state.sch.get_loops(copy)[-1]


def _tensorize(state: State, gemm: BlockRV, dtype: DType, intrinsic: str) -> None:
    rows, columns, depth = state.sch.get_loops(gemm)[-3:]
    outer, inner = state.sch.split(depth, [None, 32 // dtype.bytes])
    state.sch.reorder(outer, rows, columns, inner)
    state.sch.tensorize(rows, intrinsic)
