"""What a benchmark needs to know of an operator. Nothing here needs PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import looptir as lt

Scheduler = Callable[[lt.PrimFunc, lt.Target], lt.Schedule]


@dataclass(frozen=True)
class Workload:
    """The function's last argument is its result."""

    name: str
    func: lt.PrimFunc
    schedule: Scheduler
    # From the input tensors to the result. In float64 it is the truth; as it stands, the peer.
    in_torch: Callable[..., Any]
    # The peer, where a library has something faster than `in_torch`. It takes the same inputs.
    peer: Callable[..., Any] | None = None
    # Makes the arguments on the device that it is given. Otherwise they are random, and have the
    # function's shapes.
    arguments: Callable[[str], tuple[Any, ...]] | None = None
    compiled: bool = True  # whether `torch.compile` of the peer competes too
    tolerance: float = 1e-3  # of ‖result − exact‖ / ‖exact‖
    results: int = 1  # With more, those are the last arguments, and `in_torch` gives a tuple.
    alternatives: Mapping[str, Scheduler] = field(default_factory=dict)
