"""Scans and argmax, by the rules and beside PyTorch."""

from __future__ import annotations

import itertools
from functools import partial

import looptir as lt
from benchmarks.operators.workload import Workload
from looptir import ops
from looptir.auto import candidates


def _candidate(number: int, func: lt.PrimFunc, target: lt.Target) -> lt.Schedule:
    return list(itertools.islice(candidates(func, target), number + 1))[-1].schedule()


def _workload(name: str, shape: tuple[int, ...], axis: int, others: int = 0) -> Workload:
    x = ops.placeholder(shape, name="x")
    return Workload(
        f"{name} {'×'.join(map(str, shape))}" + ", down the columns" * (axis == 0),
        ops.function([x], getattr(ops, name)(x, axis)),
        lt.auto_schedule,
        lambda x: getattr(x, name)(axis),
        tolerance=1e-5,
        alternatives={f"candidate {n}": partial(_candidate, n) for n in range(1, others + 1)},
    )


def workloads(longest: int = 1 << 26, vocabulary: int = 128256) -> list[Workload]:
    return [
        _workload("cumsum", (longest,), -1, others=4),
        _workload("cumsum", (256, vocabulary), -1, others=4),
        _workload("cumsum", (8192, 4096), -1),
        _workload("cumsum", (65536, 256), -1),
        _workload("cumsum", (16384, 2048), 0),
        _workload("argmax", (256, vocabulary), -1, others=2),
    ]
