"""The steps that the `mma` and `wgmma` schedules share."""

from __future__ import annotations

import looptir as lt
from benchmarks.gemm.program import Problem


def pad_to_tiles(sch: lt.Schedule, p: Problem, tile: tuple[int, int, int]):
    """Round the product up to whole tiles. Returns the block that writes C."""
    sch.pad_einsum("mma", [1, *tile])
    if p.m % tile[0] == 0 and p.n % tile[1] == 0:
        return sch.get_block("out")
    sch.reverse_compute_inline("out")  # into the block that crops the padded result
    return sch.get_consumers("mma")[0]


def fill_shared(sch: lt.Schedule, mma, operand: int, loop, span: int = 128):
    """Copy an operand's tile to swizzled shared memory in each iteration of `loop`."""
    source = sch.get(mma).reads[operand].buffer.name
    copy = sch.cache_read(mma, operand, "shared")
    sch.compute_at(copy, loop)
    if source.endswith("_pad"):
        sch.compute_inline(source)  # The copy fills with zeros; nothing padded is stored.
    sch.set_layout(copy, ("write", 0), lt.layout.swizzle(span))
    return copy
