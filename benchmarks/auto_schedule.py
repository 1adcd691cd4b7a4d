"""`auto_schedule` beside the hand schedules, on a GPU: `python -m benchmarks.auto_schedule`.

In each row the peer is the hand schedule. Both kernels are checked before they are timed.
"""

from __future__ import annotations

import importlib
import re
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import looptir as lt
from benchmarks.gemm import __main__ as gemms
from benchmarks.gemm.contest import contest
from benchmarks.gemm.program import Problem, gemm
from benchmarks.gemm.rule import ranked
from benchmarks.gemm.with_wgmma import schedule_wgmma
from benchmarks.operators.__main__ import MODULES
from benchmarks.operators.contest import arguments, checked_errors, operand_copies
from benchmarks.operators.workload import Workload
from benchmarks.suites import Row, parser_for, run_suites
from benchmarks.timing import median_microseconds

HAND, AUTO = "hand", "auto"


def _automatic(
    func: lt.PrimFunc, hand: lt.Schedule, target: lt.Target
) -> tuple[lt.Module, str, str]:
    """The kernel, what was chosen, and how long that took. It may round as the hand one does."""
    if "wgmma.fast" in str(hand.trace):
        func = func.with_attr("allow_fast_fp8_sums", True)
    start = time.process_time()
    sch = lt.auto_schedule(func, target)
    seconds = time.process_time() - start
    choices = re.findall(r"chosen: +(.*)", sch.explain())
    return lt.build(sch, target), "; ".join(choices), f"scheduled in {seconds:.1f} s"


def gemm_suite(problems: list[Problem]) -> Iterator[Row]:
    target = lt.Target("cuda")
    for p in problems:
        fast = p.dtype == gemms.E4M3
        config = ranked(p, target.sm_count, "wgmma.fast" if fast else "wgmma")[0]
        hand = schedule_wgmma(p, config, target.sm_count)
        kernel, chosen, remark = _automatic(gemm(p), hand, target)
        results = contest(p, {HAND: lt.build(hand, target), AUTO: kernel}, fast)
        ours, theirs = results[AUTO], results[HAND]
        yield Row(str(p), chosen, ours.microseconds, theirs.microseconds, ours.error, remark)


def operator_suite(module: str) -> Iterator[Row]:
    target = lt.Target("cuda")
    for workload in importlib.import_module(f"benchmarks.operators.{module}").workloads():
        hand = workload.schedule(workload.func, target)
        kernel, chosen, remark = _automatic(workload.func, hand, target)
        kernels = {HAND: lt.build(hand, target), AUTO: kernel}
        first = arguments(workload, "cuda")
        errors = checked_errors(workload, kernels, first)
        times = _timed(workload, kernels, first)
        yield Row(workload.name, chosen, times[AUTO], times[HAND], errors[AUTO], remark)


def _timed(workload: Workload, kernels: dict[str, lt.Module], first: tuple) -> dict[str, float]:
    copies = operand_copies(workload, first)
    launches = {name: lambda n, run=kernel: run(*copies[n]) for name, kernel in kernels.items()}
    return median_microseconds(launches, len(copies))


SUITES = {
    "headline": partial(gemm_suite, gemms.HEADLINE),
    "kinds": partial(gemm_suite, gemms.KINDS),
    "models": partial(gemm_suite, gemms.MODELS),
    **{module: partial(operator_suite, module) for module in MODULES},
}


def _collected(suite: Callable[[], Iterator[Row]], rows: list[Row]) -> Iterator[Row]:
    for row in suite():
        rows.append(row)
        yield row


if __name__ == "__main__":
    everything: list[Row] = []
    suites = {name: partial(_collected, suite, everything) for name, suite in SUITES.items()}
    run_suites(suites, parser_for(SUITES, __doc__).parse_args())
    mean = statistics.geometric_mean(row.speedup for row in everything)
    worst = min(everything, key=lambda row: row.speedup)
    print(f"\nall {len(everything)}: geometric mean {mean:.3f}×")
    print(f"least {worst.speedup:.3f}×, for {worst.case}")
