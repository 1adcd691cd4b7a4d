"""A chain whose scores are a large GEMM, as logits are. Its epilogue reduces each tile of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from looptir.auto.cost.gemm import LAUNCH, rates_of
from looptir.auto.patterns.chain import Chain
from looptir.auto.patterns.operator import ceil_div
from looptir.auto.rules.chain import tensor_cores
from looptir.auto.rules.chain.fuse import Tiling, fuse
from looptir.auto.rules.chain.wgmma import by_tma
from looptir.auto.rules.gemm import steps
from looptir.auto.rules.gemm.options import timed_option
from looptir.auto.rules.gemm.steps import Staging
from looptir.auto.state import Option, State
from looptir.schedule import BlockRV

_SHORTEST = 256  # With less depth, rows can stay in a thread block, and roll over the keys.
_STAGE = 128  # bytes of each row in a pipeline stage


def long_depth_options(state: State, chain: Chain) -> Iterator[Option]:
    limits = state.limits
    is_one_gemm = len(chain.scores) == 1 and not chain.gemm_sinks and not chain.outer_keys
    if not (limits.has_wgmma and is_one_gemm and chain.depth > _SHORTEST):
        return
    if not tensor_cores.suits_tensor_cores(state, chain):
        return
    count, rows = chain.size(*chain.batch, *chain.group), chain.size(chain.row)
    is_fp8 = chain.scores[0].resident.dtype.is_fp8  # Its precise sums take a second accumulator.
    shapes = [(256, 2, 8), (256, 1, 16), (256, 2, 16), (256, 2, 32), (128, 2, 16), (128, 1, 16)]
    for rank, (keys, cluster, group) in enumerate(shapes):
        if (is_fp8 and keys > 128) or (cluster > 1 and rows < 128 * cluster):
            continue
        tiles = (
            count * ceil_div(rows, 128 * cluster) * cluster * ceil_div(chain.size(chain.key), keys)
        )
        macs = ceil_div(tiles, limits.sm_count) * 128 * keys * chain.depth
        time = 2 * LAUNCH + macs / rates_of(limits).mma * (1 + rank / 100) * (1 + 12 / keys)
        text = f"wgmma, 128×{keys} tiles reduced apart, clusters of {cluster}, groups of {group}"
        apply = partial(_schedule, chain=chain, keys=keys, cluster=cluster, group=group)
        option = timed_option(state, f"tiles reduced apart, {keys}", text, time, tiles, apply)
        yield replace(option, levels=None, tier="")


def _schedule(state: State, chain: Chain, keys: int, cluster: int, group: int) -> BlockRV:
    sch, size = state.sch, chain.scores[0].resident.dtype.bytes
    stagings = {
        x: Staging(x.along_k or size == 1, not by_tma(state, x, 128)) for x in chain.operands
    }
    tiling = Tiling((cluster, 2, 64), keys, _STAGE // size, parts=None, stagings=stagings)
    fused = fuse(state, chain, tiling)
    [gemm], (row, rank, warpgroup), part = fused.scores, fused.rows, fused.part
    assert part is not None
    sch.reorder(part, rank, warpgroup)
    tensor_cores.keep_in_registers(state, fused, warpgroup)
    i, j, k = sch.get_loops(gemm.block)[-3:]
    stage, inner, k = sch.split(k, [None, _STAGE // 32, 32 // size])
    sch.reorder(stage, inner, i, j, k)
    tiles = state.fuse([*fused.batch, sch.rasterize(row, part, group)])
    grid = steps.persistent_count(state, tiles, max(state.limits.sm_count // cluster, 1))
    wave, sm = sch.split(tiles, [None, grid])
    sch.reorder(sm, rank, wave)
    sch.bind(rank, "cluster.x")
    sch.bind(warpgroup, "warpgroup")
    for buffer in (gemm.streamed, gemm.resident):
        sch.tensorize(
            tensor_cores.load_shared(state, fused, [gemm.block], buffer, stage)[1], "tma.load"
        )
    sch.decompose_reduction(gemm.block, stage)
    sch.tensorize(i, "wgmma")
    sch.pipeline(stage, min((state.limits.shared_per_block - 1024) // ((128 + keys) * _STAGE), 6))
    sch.specialize(stage)
    tensor_cores.finish(state, chain, fused, warpgroup)
    sch.bind(sm, "blockIdx.x")
    return gemm.block
