"""Operators beside PyTorch, on a GPU: `python -m benchmarks.operators [SUITE ...]`."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Iterator
from functools import partial

import looptir as lt
from benchmarks.operators.contest import contest
from benchmarks.suites import Row, parser_for, run_suites

MODULES = ("fusion", "convolution", "pointwise", "memory_bound", "row_norms", "quantised")


def suite(module: str, options: argparse.Namespace) -> Iterator[Row]:
    target = lt.Target("cuda")
    for workload in importlib.import_module(f"benchmarks.operators.{module}").workloads():
        schedules = {"": workload.schedule, **(workload.alternatives if options.all else {})}
        kernels = {
            name: lt.build(schedule(workload.func, target), target)
            for name, schedule in schedules.items()
        }
        outcome = contest(workload, kernels, compile_peer=not options.eager)
        times, peer = outcome.microseconds, outcome.best_peer
        for name in kernels:
            remark = f"{outcome.terabytes_per_second(name):.2f} TB/s, peer {peer}"
            yield Row(workload.name, name, times[name], times[peer], outcome.errors[name], remark)


if __name__ == "__main__":
    parser = parser_for(MODULES, __doc__)
    parser.add_argument("--all", action="store_true", help="also time the alternative schedules")
    parser.add_argument("--eager", action="store_true", help="leave torch.compile out: it is slow")
    options = parser.parse_args()
    run_suites({module: partial(suite, module, options) for module in MODULES}, options)
