"""Choosing a Hopper schedule from a problem's sizes, by a model of where the time goes.

The model knows no particular size. Its constants were fitted to `python -m benchmarks.gemm.sweep`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmarks.gemm.program import Problem
from benchmarks.gemm.with_wgmma import WgmmaConfig

SHARED_BYTES = 232_448
ROW_BYTES = 128  # of k, in each stage

# (rows, columns, warpgroups, turns)
_TILES = (
    *((128, columns, 2, False) for columns in (256, 192, 160, 128, 96, 64)),
    (256, 128, 2, False),
    *((128, columns, 2, True) for columns in (192, 160, 128, 64)),
    *((64, columns, 1, False) for columns in (256, 128, 64)),
)


@dataclass(frozen=True)
class Costs:
    """In microseconds, or microseconds per unit."""

    launch: float = 2.2
    cluster: float = 0.553
    second_kernel: float = 3.27
    tensor: float = 1.43e-05  # a tile element, for one stage
    operand: float = 0.22  # what reading A from shared memory adds, in columns
    step: float = 0.144  # a stage, whatever its size
    feed: float = 2.02e-06  # a byte into one SM
    l2: float = 2.01e-08  # a byte out of L2
    misaligned: float = 6.76  # how much dearer a byte is when rows straddle L2's lines
    epilogue: float = 1.03e-05  # a byte out of one SM
    dram: float = 3.55e-07  # a byte
    energy: float = 1.81e-07  # a tile element and stage, when power is the limit
    energy_of_feed: float = 0.00123  # a byte, in tile elements
    turns: float = 0.958  # the main loop's time when warpgroups take turns, as a share


def candidates(p: Problem, sm_count: int, intrinsic: str) -> Iterator[WgmmaConfig]:
    shapes = [
        WgmmaConfig(rows, columns, warpgroups=groups, turns=turns, cluster=cluster)
        for (rows, columns, groups, turns), cluster in itertools.product(_TILES, [(1, 1), (2, 1)])
    ]
    if p.m <= 64:
        few = -(-p.m // 16) * 16
        shapes += [WgmmaConfig(64 * n, few, warpgroups=n, transposed=True) for n in (1, 2)]
    promotes = p.dtype.startswith("float8") and intrinsic == "wgmma"
    for shape in shapes:
        held = shape.rows * shape.columns // 128 // (1 if shape.turns else shape.warpgroups)
        # An operand whose k is not last comes in whole 128-byte panels.
        panelled = p.layout[1] == "N" and not shape.transposed and shape.columns % 64
        panelled = panelled or (p.layout[0] == "T" and shape.transposed and shape.columns % 64)
        if held * (1 + promotes) > 192 or panelled:
            continue
        fit = sm_count // _tiles(p, shape)
        # With no epilogue to pause them, the loads of small tiles outrun L2 unless they are shared.
        if shape.turns and shape.columns <= 128 and shape.cluster == (1, 1) and not fit:
            continue
        for splits in {1, fit, 1 << max(fit.bit_length() - 1, 0)} - {0}:
            if splits == 1 or _steps(p, splits) >= 8:
                yield _filled(p, replace(shape, splits=splits, intrinsic=intrinsic))


def _filled(p: Problem, c: WgmmaConfig) -> WgmmaConfig:
    """As many stages as fit beside the epilogue's panels."""
    room = SHARED_BYTES - 1024 - c.warpgroups * c.panels * 64 * 128
    # With few rows, memory is the limit, and it prefers longer runs of each row.
    depth = 8 if c.transposed else 4
    stages = min(room // ((c.rows + c.columns) * 32 * depth), 8)
    streamed = c.transposed or c.splits > 1  # One wave reads each operand, at one time.
    group = 2048 // (c.rows * c.cluster[0])
    return replace(c, stages=stages, depth=depth, streamed=streamed, group=group)


def _tiles(p: Problem, c: WgmmaConfig) -> int:
    m, n = (p.n, p.m) if c.transposed else (p.m, p.n)
    down, across = c.cluster
    rows, columns = -(-m // (c.rows * down)) * down, -(-n // (c.columns * across)) * across
    return p.batch * rows * columns * c.splits


def _steps(p: Problem, splits: int) -> int:
    return -(-p.k * p.item_bytes // (ROW_BYTES * splits))


def predicted_microseconds(p: Problem, c: WgmmaConfig, sm_count: int, costs: Costs) -> float:
    tiles, steps = _tiles(p, c), _steps(p, c.splits)
    waves = -(-tiles // sm_count)
    area = c.rows * (c.columns + costs.operand)
    fed = (c.rows / c.cluster[1] + c.columns / c.cluster[0]) * ROW_BYTES
    pitches = (p.stored_a(p.m, p.k)[1], p.stored_b(p.k, p.n)[1])
    if any(pitch * p.item_bytes % 64 for pitch in pitches):
        fed *= 1 + costs.misaligned
    result = c.rows * c.columns * (4 if c.splits > 1 else p.out_bytes)

    stage = _soft_max(area * costs.tensor, fed * costs.feed) + costs.step
    one_sm = waves * steps * stage
    power = tiles * steps * (area + fed * costs.energy_of_feed) * costs.energy
    l2 = tiles * steps * fed * costs.l2
    moved = p.batch * ((p.m + p.n) * p.k * p.item_bytes + p.m * p.n * p.out_bytes)
    # Turns hide each epilogue but the last, which a single warpgroup does.
    epilogues = 2 if c.turns else waves
    extra = epilogues * result * costs.epilogue + costs.cluster * (c.cluster != (1, 1))
    share = costs.turns if c.turns else 1
    if c.splits > 1:
        extra += costs.second_kernel + tiles * result * costs.dram
    return costs.launch + extra + _soft_max(one_sm * share, power * share, l2, moved * costs.dram)


def _soft_max(*times: float) -> float:
    """Limits that are close to each other all cost something."""
    return math.pow(sum(time**6 for time in times), 1 / 6)


def ranked(p: Problem, sm_count: int, intrinsic: str = "wgmma") -> list[WgmmaConfig]:
    """The candidates, with the one predicted to be fastest first."""
    return sorted(
        candidates(p, sm_count, intrinsic),
        key=lambda c: predicted_microseconds(p, c, sm_count, Costs()),
    )
