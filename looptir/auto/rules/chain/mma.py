"""A chain on `mma`, from sm_80. Each warp keeps its rows in registers, and all copy the keys."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from looptir.auto.cost.chain_tiles import ChainShape
from looptir.auto.cost.gemm import LAUNCH, rates_of, smooth_max
from looptir.auto.patterns.chain import DEEPEST, Chain
from looptir.auto.patterns.operator import ceil_div
from looptir.auto.rules.chain import tensor_cores
from looptir.auto.rules.chain.fuse import HEADROOM, Tiling, fuse
from looptir.auto.rules.gemm.options import timed_option
from looptir.auto.rules.gemm.steps import Staging
from looptir.auto.state import Option, State
from looptir.ir.expr import Buffer, Const
from looptir.ir.lowered.limits import Limits
from looptir.schedule import BlockRV, LoopRV

_REGISTERS = 190  # for accumulators
_STAGE = 128  # bytes of depth in a pipeline stage, where the rows are too long to stay
_BEHIND_WGMMA = 3  # so that it only stands in for a refused schedule


@dataclass(frozen=True)
class _Config:
    warps: int
    rows: int  # of one warp
    keys: int
    stages: int
    folds_group: bool
    parts: int = 1
    is_deep: bool = False

    def __str__(self) -> str:
        notes = f"{self.warps} warps, {self.stages} stages" + ", heads as rows" * self.folds_group
        notes += f", keys in {self.parts} parts" * (self.parts > 1)
        return f"{self.warps * self.rows}×{self.keys} tiles, {notes}"


def mma_options(state: State, chain: Chain) -> Iterator[Option]:
    is_deep = chain.depth > DEEPEST
    if not tensor_cores.suits_tensor_cores(state, chain) or (is_deep and len(chain.scores) > 1):
        return
    p, limits = tensor_cores.shape_of(chain), state.limits
    folds = (False, True) if chain.can_fold_group and p.rows % 64 else (False,)
    shapes = itertools.product((4, 8, 2, 1), (32, 16), (128, 64, 32, 16), (2, 1), folds)
    for c in (_Config(*shape, is_deep=is_deep) for shape in shapes):
        held = c.rows // 16 * (sum(p.widths) + c.keys * len(p.depths)) // 2
        if held > _REGISTERS or _shared_bytes(p, c) > limits.shared_per_block:
            continue
        parts = min(2 * limits.sm_count // _count_tiles(p, c), p.keys // (2 * c.keys))
        can_split = parts > 1 and p.repeats == 1 and isinstance(chain.extent(chain.key), Const)
        for each in [c, *[replace(c, parts=parts)] * can_split]:
            time = _microseconds(p, each, limits) * (_BEHIND_WGMMA if limits.has_wgmma else 1)
            family = f"chain on mma, {each.parts > 1}, {c.folds_group}"
            apply = partial(_schedule, chain=chain, c=each)
            option = timed_option(state, family, f"mma, {each}", time, _count_tiles(p, each), apply)
            yield replace(option, levels=None, tier="")


def _shared_bytes(p: ChainShape, c: _Config) -> int:
    if c.is_deep:
        return c.stages * (c.warps * c.rows + c.keys) * _STAGE + 2 * c.keys * sum(p.widths)
    return c.warps * c.rows * sum(p.depths) + c.stages * c.keys * p.key_bytes


def _count_tiles(p: ChainShape, c: _Config) -> int:
    return c.parts * p.count_tiles(c.warps * c.rows, c.folds_group)


def _microseconds(p: ChainShape, c: _Config, limits: Limits) -> float:
    """From peaks alone. Taller warps and wider tiles load less for each multiply-add."""
    rates, tiles = rates_of(limits), _count_tiles(p, c)
    keys = ceil_div(ceil_div(p.keys, c.parts), c.keys) * c.keys * p.repeats
    resident = min(
        limits.shared_per_sm // _shared_bytes(p, c), 8 // c.warps, ceil_div(tiles, limits.sm_count)
    )
    warps = max(resident, 1) * c.warps
    macs = (
        ceil_div(tiles, limits.sm_count)
        * c.warps
        * c.rows
        * keys
        * (sum(p.depths) // 2 + sum(p.widths))
    )
    loss = (1 + 6 / c.rows + 10 / c.keys + 0.2 / c.warps + 0.2 * (c.stages == 1)) * max(
        1, 5 / warps
    )
    streamed = tiles * keys * p.key_bytes / (1 if p.rows * p.group <= c.warps * c.rows else 4)
    return LAUNCH * (1 + (c.parts > 1)) + smooth_max(macs / rates.mma * loss, streamed / rates.dram)


def _schedule(state: State, chain: Chain, c: _Config) -> BlockRV:
    sch, size = state.sch, tensor_cores.narrowest_bytes(chain)
    residents = [each.resident for each in chain.scores if not c.is_deep]
    stagings = {
        x: Staging(
            x.along_k or x.dtype.bytes == 1,  # ldmatrix transposes only 16 bits.
            x not in residents
            and not (x.gather and x.dtype.bytes > 1)
            and not (x.is_plain(state.assumes_aligned) and (x.along_k or x.dtype.bytes > 1)),
        )
        for x in chain.operands
    }
    tiling = Tiling(
        rows=(c.warps, c.rows),
        keys=c.keys,
        depth_multiple=(_STAGE if c.is_deep else 32) // size,
        width_multiple=16,
        headroom=HEADROOM if chain.gemm_sinks else 1,
        folds_group=c.folds_group,
        parts=c.parts,
        starts_scores=True,
        stagings=stagings,
    )
    fused = fuse(state, chain, tiling)
    (row, warp), step = fused.rows, fused.step
    assert step is not None
    tensor_cores.keep_in_registers(state, fused, warp)
    tile = state.fuse([*filter(None, [fused.part]), *fused.batch, row])
    sch.bind(warp, "warp")
    depths = [_tiled(state, gemm.block, 32 // gemm.resident.dtype.bytes) for gemm in fused.scores]
    places = dict.fromkeys(fused.streamed, step)
    staged = step
    if c.is_deep:
        staged, inner = sch.split(depths[0][0], [None, _STAGE // 32])
        depths[0] = (inner, *depths[0][1:])
        places[fused.scores[0].streamed] = staged
    copies: dict[Buffer, Buffer] = {}
    readers = fused.streamed | fused.resident
    places |= dict.fromkeys(fused.resident, staged if c.is_deep else tile)
    for buffer, loop in reversed(places.items()):
        copy, rows = tensor_cores.load_shared(state, fused, readers[buffer], buffer, loop)
        sch.distribute(rows)
        copies[buffer] = state.output(copy)
    for gemm, loops in zip(fused.scores, depths, strict=True):
        _on_mma(state, gemm.block, loops, [copies[gemm.resident], copies[gemm.streamed]])
    for sink in fused.sinks:
        _on_mma(state, sink.block, _tiled(state, sink.block, 16), [copies[sink.streamed]])
    if c.stages > 1:
        sch.pipeline(staged, c.stages)
    tensor_cores.finish(state, chain, fused, warp)
    sch.bind(tile, "blockIdx.x")
    return fused.scores[0].block


def _tiled(state: State, gemm: BlockRV, depth: int) -> tuple[LoopRV, LoopRV, LoopRV]:
    """The loops over the instructions' depths and columns, and the outermost of one instruction."""
    sch = state.sch
    i, j, k = sch.get_loops(gemm)[-3:]
    (ii, i), (kk, k) = sch.split(i, [None, 16]), sch.split(k, [None, depth])
    jj, half, j = sch.split(j, [None, 2, 8])  # One ldmatrix serves two instructions.
    sch.reorder(kk, jj, ii, half, i, j, k)
    return kk, jj, i


def _on_mma(
    state: State, gemm: BlockRV, loops: tuple[LoopRV, LoopRV, LoopRV], shared: list[Buffer]
) -> None:
    """`shared` are the operands that are not in registers yet, with that of the columns last."""
    depth, columns, instruction = loops
    for buffer, loop in zip(shared[::-1], (columns, depth), strict=False):
        state.sch.compute_at(state.cache_read([gemm], buffer, "fragment"), loop)
    state.sch.tensorize(instruction, "mma")
    state.sch.unroll(depth)
