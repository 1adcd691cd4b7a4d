"""Timing kernels side by side on one GPU.

Each contender is captured in a CUDA graph of about 4 ms that cycles through enough copies of the
operands to miss L2. The graphs are replayed in a new order in each round, because the card slows as
it warms, and runs faster after a kernel that drew little power. A contender's time is its median
over the rounds, of which there are enough for that to lie after the first drop of the clock.
"""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable

import torch

Launch = Callable[[int], object]  # launches once, on that copy of the operands

_BEYOND_L2 = 200_000_000  # bytes: four times an H100's L2
_GRAPH_MICROSECONDS = 4000


def copies_to_miss_l2(bytes_per_copy: int) -> int:
    return min(max(-(-_BEYOND_L2 // bytes_per_copy), 2), 48)


class _Graph:
    def __init__(self, launch: Launch, copies: int, cycles: int) -> None:
        self.launches = copies * cycles
        self.graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.current_stream()
        if stream == torch.cuda.default_stream():  # That one cannot be captured.
            stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):  # First calls load code and allocate; a capture cannot.
            for copy in range(copies):
                launch(copy)
        torch.cuda.synchronize()
        with torch.cuda.graph(self.graph, stream=stream):
            for number in range(self.launches):
                launch(number % copies)

    def microseconds_per_launch(self) -> float:
        before = torch.cuda.Event(enable_timing=True)
        after = torch.cuda.Event(enable_timing=True)
        before.record()
        self.graph.replay()
        after.record()
        after.synchronize()
        return before.elapsed_time(after) * 1000 / self.launches


def median_microseconds(
    contenders: dict[str, Launch], copies: int, rounds: int = 61
) -> dict[str, float]:
    probe = _Graph(next(iter(contenders.values())), copies, 1)
    one_cycle = min(probe.microseconds_per_launch() for _ in range(2)) * copies
    cycles = max(round(_GRAPH_MICROSECONDS / one_cycle), 1)
    order = [(name, _Graph(launch, copies, cycles)) for name, launch in contenders.items()]
    shuffle = random.Random(0).shuffle
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, graph in order:
            samples[name].append(graph.microseconds_per_launch())
        shuffle(order)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}
