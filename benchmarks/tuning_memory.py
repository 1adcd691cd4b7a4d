"""The tuner's memory over a long run, on Linux: `python -m benchmarks.tuning_memory [--target T]`.

For each hundred trials it prints the most that this process held, and all its workers together.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import looptir as lt
from looptir import ops
from looptir.auto.tuning import Progress

_WINDOW = 100  # trials


def space(target: lt.Target) -> lt.Space:
    """Thousands of ways to scale an array, each with code of its own."""

    def schedule(sch: lt.Schedule) -> None:
        (loop,) = sch.get_loops("multiply")
        threads = sch.sample_categorical(list(range(32, 544)), [1] * 512)
        steps = sch.sample_categorical(list(range(1, 17)), [1] * 16)
        block, step, thread = sch.split(loop, [None, steps, threads])
        if target.limits:
            sch.reorder(thread, step)
            sch.bind(block, "blockIdx.x")
            sch.bind(thread, "threadIdx.x")

    x = ops.placeholder((1 << 20,), name="x")
    return lt.Space(ops.function([x], x * 2), schedule)


def _workers() -> Iterator[str]:
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{os.getpid()}\n" in status.read_text():
                yield status.parent.name


def _mebibytes(process: str) -> float:
    try:
        pages = int(Path("/proc", process, "statm").read_text().split()[1])
    except OSError:  # It has just ended.
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=lt.Target, default=lt.Target("c"))
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    window: list[tuple[float, float]] = []

    def note(progress: Progress) -> None:
        window.append((_mebibytes("self"), sum(map(_mebibytes, _workers()))))
        if len(window) == _WINDOW:
            own, workers = map(max, zip(*window, strict=True))
            print(f"tuner {own:6.1f} MiB  workers {workers:7.1f} MiB  {progress}", flush=True)
            window.clear()

    with tempfile.TemporaryDirectory() as folder:
        os.environ["LOOPTIR_CACHE_DIR"] = folder
        settings = (options.target, options.trials, Path(folder, "tuning.db"))
        lt.tune(space(options.target), *settings, workers=options.workers, progress=note)


if __name__ == "__main__":
    main()
