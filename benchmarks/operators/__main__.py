"""Operators beside PyTorch, on a GPU: `python -m benchmarks.operators [SUITE ...]`."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Iterator
from functools import partial

import looptir as lt
from benchmarks.building import built_in_parallel
from benchmarks.operators.contest import contest
from benchmarks.operators.workload import Workload
from benchmarks.suites import Row, parser_for, run_suites

MODULES = (
    "fusion",
    "convolution",
    "pointwise",
    "memory_bound",
    "row_norms",
    "long_rows",
    "scans",
    "sorting",
    "quantised",
    "indexing",
    "experts",
)


def workloads_of(module: str) -> list[Workload]:
    return importlib.import_module(f"benchmarks.operators.{module}").workloads()


def suite(module: str, options: argparse.Namespace) -> Iterator[Row]:
    target, workloads, jobs = lt.Target("cuda"), workloads_of(module), {}
    for workload in workloads:
        schedules = {"": workload.schedule, **(workload.alternatives if options.all else {})}
        for name, schedule in schedules.items():
            jobs[workload.name, name] = partial(schedule, workload.func, target)
    built = built_in_parallel(jobs, target)
    for workload in workloads:
        kernels = {name: built[case, name].kernel for case, name in built if case == workload.name}
        outcome = contest(workload, kernels, compile_peer=not options.eager)
        times = outcome.microseconds
        peers = {name: time for name, time in times.items() if name not in kernels}
        best = min(peers.values())
        for name in kernels:
            rate = f"{outcome.moved_bytes / times[name] / 1e6:.2f} TB/s"
            yield Row(workload.name, name, times[name], best, outcome.errors[name], rate, peers)


if __name__ == "__main__":
    parser = parser_for(MODULES, __doc__)
    parser.add_argument("--all", action="store_true", help="also time the alternative schedules")
    parser.add_argument("--eager", action="store_true", help="leave torch.compile out: it is slow")
    options = parser.parse_args()
    run_suites({module: partial(suite, module, options) for module in MODULES}, options)
