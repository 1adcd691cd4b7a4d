"""Attention for Hopper. Both programs take the same hardware steps, each of which is an option."""

from __future__ import annotations

from dataclasses import dataclass

import looptir as lt
from examples.attention.program import ROWS, Problem, online, textbook
from examples.gemm.with_wgmma import store_by_tma


@dataclass(frozen=True)
class Config:
    """The length must be a multiple of `keys`, and of a cluster's rows."""

    keys: int = 128  # in each step
    warpgroups: int = 2  # of 64 rows each
    stages: int = 2
    skip_masked: bool = True  # the tiles above the diagonal
    fast_math: bool = True
    rotate: bool = True
    ping_pong: bool = True
    lazy: bool = True  # rescale only once a weight would pass 256
    q_in_registers: bool = True
    cluster: int = 1


def schedule_textbook(p: Problem, c: Config, sm_count: int) -> lt.Schedule:
    sch = lt.Schedule(textbook(p))
    _, i, j = sch.get_loops("max")
    *_, wg, i = sch.split(i, [None, c.cluster, c.warpgroups, ROWS])
    step, j = sch.split(j, [None, c.keys])
    sch.reorder(step, i)
    values = sch.get_block("values")
    fuse_softmax(sch, wg, step, headroom=256 if c.lazy else 1)
    map_to_hopper(sch, sch.get_block("scores"), values, p.causal, c, sm_count)
    return sch


def schedule_online(p: Problem, c: Config, sm_count: int) -> lt.Schedule:
    sch = lt.Schedule(online(p, c.keys, threshold=5.5 if c.lazy else 0.0))
    sch.split(sch.get_loops("scores")[1], [None, c.cluster, c.warpgroups])
    map_to_hopper(sch, sch.get_block("scores"), sch.get_block("values"), p.causal, c, sm_count)
    return sch


def fuse_softmax(sch: lt.Schedule, wg, step, headroom: int) -> None:
    """Derive the online softmax, with everything between the inputs and the result in registers."""
    sch.decompose_reduction("max", step)
    total, result = (sch.rolling_update(name, step, headroom) for name in ("sum", "values"))
    sch.compute_at("logits", step)
    sch.compute_at("scores", step)
    sch.reverse_compute_at(total, wg)
    sch.compute_inline(result)
    sch.reverse_compute_at("out", wg)
    for block in sch.get_child_blocks(wg)[:-1]:
        sch.set_scope(block, 0, "fragment")


def map_to_hopper(sch: lt.Schedule, scores, values, causal: bool, c: Config, sm_count: int) -> None:
    head, tile, rank, wg, step = sch.get_loops(scores)[:5]
    sch.bind(wg, "warpgroup")
    reader = scores
    if c.q_in_registers:
        reader = sch.cache_read(scores, "Q", "fragment")
        sch.compute_at(reader, wg)
    load_by_tma(sch, reader, "Q", rank)
    load_by_tma(sch, values, "V", step)
    load_by_tma(sch, scores, "K", step)
    sch.decompose_reduction(scores, sch.get_loops(scores)[-3])
    for gemm in (scores, values):
        i, j, k = sch.get_loops(gemm)[-3:]
        ko, k = sch.split(k, [None, 16])
        sch.reorder(ko, i, j, k)
        sch.tensorize(i, "wgmma")
    store_by_tma(sch, sch.get_block("out"), panels=2)

    skips = causal and c.skip_masked
    pair = bind_persistent_blocks(sch, head, tile, rank, sm_count // c.cluster, skips)
    for loop, stages in ((step, c.stages), (pair, 1)):
        sch.pipeline(loop, stages)
        sch.specialize(loop)
    if skips:
        sch.narrow(step)
    if c.fast_math:
        sch.annotate(wg, "fast_math", 1)
    if c.rotate:
        sch.rotate(values, after=scores)
    if c.ping_pong:
        sch.ping_pong(step)


def load_by_tma(sch: lt.Schedule, reader, buffer: str, loop) -> None:
    copy = sch.cache_read(reader, buffer, "shared")
    sch.compute_at(copy, loop, index=0)
    sch.set_layout(copy, ("write", 0), lt.layout.swizzle(128))
    sch.tensorize(sch.get_loops(copy)[-2], "tma.load")


def bind_persistent_blocks(sch: lt.Schedule, head, tile, rank, clusters: int, uneven: bool):
    """Each cluster takes tile after tile: if they are uneven, a long one and then a short one.

    Returns the innermost loop over tiles.
    """
    together = 2 if uneven and int(sch.get(tile).extent) % 2 == 0 else 1
    if together == 2:
        sch.zigzag(tile)
    tiles = sch.fuse(head, tile)
    count = int(sch.get(tiles).extent) // together
    wave, sm, pair = sch.split(tiles, [None, min(clusters, count), together])
    sch.reorder(sm, rank, wave, pair)
    sch.bind(sm, "blockIdx.x")
    sch.bind(rank, "cluster.x")
    if count % min(clusters, count):  # The last wave is not full.
        sch.narrow(wave)
    return pair
