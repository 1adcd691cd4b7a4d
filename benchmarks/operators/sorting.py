"""Top-k and sorts, with their indices, by the rules and beside PyTorch."""

from __future__ import annotations

import looptir as lt
from benchmarks.operators.workload import Workload
from looptir import ops


def _workload(shape: tuple[int, ...], k: int | None = None) -> Workload:
    def stable(x):  # PyTorch's own top-k breaks ties in no set way.
        return tuple(each[..., :k] for each in x.sort(stable=True, descending=k is not None))

    x = ops.placeholder(shape, name="x")
    return Workload(
        f"{'sort' if k is None else f'top {k} of'} {'×'.join(map(str, shape))}",
        ops.function([x], ops.sort(x) if k is None else ops.topk(x, k)),
        lt.auto_schedule,
        stable,
        peer=lambda x: x.sort() if k is None else x.topk(k),
        compiled=False,
        tolerance=0,
        results=2,
    )


def workloads(vocabulary: int = 128256) -> list[Workload]:
    tops = [((256, vocabulary), 50), ((16384, 256), 8), ((1, vocabulary), 50)]
    sorts = [(16384, 256), (4096, 4096), (256, vocabulary), (1 << 20,), (1 << 24,)]
    return [*(_workload(shape, k) for shape, k in tops), *map(_workload, sorts)]
