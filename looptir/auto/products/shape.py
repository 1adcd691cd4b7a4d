"""All that the cost models know of a product."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    m: int
    n: int
    k: int
    batch: int = 1
    item_bytes: int = 2
    out_bytes: int = 2
    a_along_k: bool = True  # whether k is the operand's last dimension
    b_along_k: bool = True
    straddles: bool = False  # whether an operand's rows start in the middle of L2's lines

    @property
    def moved_bytes(self) -> int:
        """Each operand and the result, once."""
        inputs = (self.m + self.n) * self.k * self.item_bytes
        return self.batch * (inputs + self.m * self.n * self.out_bytes)


def soft_max(*times: float) -> float:
    """Limits that are close to each other all cost something."""
    return math.pow(sum(time**6 for time in times), 1 / 6)


def split_counts(fit: int, steps: int) -> list[int]:
    """The numbers of parts of k to consider, if the tiles would fit on the GPU `fit` times."""
    counts = sorted({fit, 1 << max(fit.bit_length() - 1, 0)})
    return [1, *(parts for parts in counts if parts > 1 and -(-steps // parts) >= 8)]
