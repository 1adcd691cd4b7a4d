"""Giving the smallest shared buffers places of their own."""

from __future__ import annotations

from dataclasses import replace

from looptir.intrin.tma_box import SHARED_ALIGNMENT
from looptir.ir.memory_map import MemoryMap
from looptir.lower.draft import Draft
from looptir.lower.shared_plan import shared_bytes

_SMALL = 256  # bytes


def separate_small_buffers(draft: Draft) -> Draft:
    """Reusing a place costs a barrier, which a row's maximum or sum is too small to be worth."""
    assert draft.limits is not None
    offsets = dict(draft.offsets)
    sizes = {buffer: shared_bytes(buffer, draft) for buffer in offsets}
    for buffer, size in sizes.items():
        start = offsets[buffer]
        others = ((offsets[b], offsets[b] + sizes[b]) for b in offsets if b is not buffer)
        if size > _SMALL or not any(low < start + size and start < high for low, high in others):
            continue
        step = max(MemoryMap(buffer, draft.ranges).alignment, SHARED_ALIGNMENT)
        end = -(-max(offsets[b] + sizes[b] for b in offsets) // step) * step
        if end + size <= draft.limits.shared_per_block:
            offsets[buffer] = end
    return replace(draft, offsets=offsets)
