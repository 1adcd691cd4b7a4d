"""The steps that the tensor-core schedules of a convolution share."""

from __future__ import annotations

import looptir as lt


def span_for(elements: int) -> int:
    """The widest swizzle that rows of this many float16 values fill."""
    return next(span for span in (128, 64, 32) if elements * 2 % span == 0)


def pad_to_tiles(sch: lt.Schedule, multiples: list[int]):
    """Round the convolution's axes up to whole tiles. Returns the block that writes Y."""
    sch.pad_einsum("conv", multiples)
    [consumer] = sch.get_consumers("conv")
    if sch.get(consumer).name_hint != "out":
        sch.reverse_compute_inline("out")  # into the block that crops the padded result
    return consumer


def inline_producers(sch: lt.Schedule, copy) -> None:
    """Make a copy read the function's argument, and fill in the padding itself."""
    while producers := sch.get_producers(copy):
        sch.compute_inline(producers[0])


def persistent_blocks(sch: lt.Schedule, tiles, rank, turns: int, sm_count: int):
    """Each cluster takes every so-manyth tile. Returns the loops over the cluster and the turns."""
    count, size = int(sch.get(tiles).extent), int(sch.get(rank).extent)
    wave, turn, sm = sch.split(tiles, [None, turns, min(sm_count // size, count)])
    sch.reorder(sm, rank, wave, turn)
    sch.bind(sm, "blockIdx.x")
    sch.bind(rank, "cluster.x")
    return turn
