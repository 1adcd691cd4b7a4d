"""What a profiled run counts."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class MemoryCounts:
    """One buffer's traffic. A request is one warp's load or store instruction.

    A transaction is a wavefront in shared memory and a 32-byte sector in global memory. The ideal
    is what the same requests would take with no bank conflict, or fully coalesced.
    """

    space: Literal["global", "shared"]
    load_requests: int = 0
    load_transactions: int = 0
    ideal_load_transactions: int = 0
    store_requests: int = 0
    store_transactions: int = 0
    ideal_store_transactions: int = 0

    @property
    def excess_loads(self) -> int:
        """Bank conflicts in shared memory; sectors wasted in global memory."""
        return self.load_transactions - self.ideal_load_transactions

    @property
    def excess_stores(self) -> int:
        return self.store_transactions - self.ideal_store_transactions

    def __add__(self, other: MemoryCounts) -> MemoryCounts:
        pairs = zip(astuple(self)[1:], astuple(other)[1:], strict=True)
        return MemoryCounts(self.space, *(mine + theirs for mine, theirs in pairs))
