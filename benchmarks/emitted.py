"""Writes the CUDA of every benchmark case, by hand and by the rules. It needs no GPU.

    python -m benchmarks.emitted FOLDER [--only TEXT]

Run it before and after a change: if `diff -r` finds the folders equal, no speed has changed.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import looptir as lt
from benchmarks.attention.cases import suites
from benchmarks.auto_schedule import automatic
from benchmarks.gemm import __main__ as gemms
from benchmarks.operators.__main__ import MODULES, workloads_of
from examples.gemm.program import Problem, gemm
from examples.gemm.rule import ranked
from examples.gemm.with_mma import MmaConfig, schedule_mma
from examples.gemm.with_wgmma import schedule_wgmma

TARGET = lt.Target("nvidia/nvidia-h100")


def cases() -> Iterator[tuple[str, Callable[[], lt.Schedule]]]:
    for p in (*gemms.HEADLINE, *gemms.KINDS, *gemms.MODELS):
        config = ranked(p, TARGET.sm_count, "wgmma.fast" if p.dtype == gemms.E4M3 else "wgmma")[0]
        yield f"gemm {p} hand", partial(schedule_wgmma, p, config, TARGET.sm_count)
        yield f"gemm {p} auto", partial(automatic, gemm(p), TARGET)
    for p in (Problem(*gemms.CUBE), Problem(*gemms.CUBE, gemms.E4M3)):
        yield f"gemm {p} mma", partial(schedule_mma, p, MmaConfig())
    for module in MODULES:
        for workload in workloads_of(module):
            schedules = {"hand": workload.schedule, "auto": automatic, **workload.alternatives}
            for name, schedule in schedules.items():
                yield f"{module} {workload.name} {name}", partial(schedule, workload.func, TARGET)
    for suite, members in suites().items():
        for case in members:
            yield f"attention {suite} {case}", partial(lt.auto_schedule, case.func(), TARGET)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", metavar="TEXT", help="a part of the files' names")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for case, schedule in cases():
        if options.only in (name := re.sub(r"\W+", "_", case, flags=re.ASCII)):
            (options.folder / f"{name}.cu").write_text(lt.lower(schedule(), TARGET).source.text)
