"""Building many kernels at once, so that a GPU does not wait for one core to schedule them all."""

from __future__ import annotations

import multiprocessing
import time
import traceback
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import looptir as lt

Key = TypeVar("Key", bound=Hashable)

# Workers inherit the jobs by fork, since closures cannot be pickled.
_jobs: list[Callable[[], lt.Schedule]] = []


@dataclass(frozen=True)
class Built:
    kernel: lt.Module
    explanation: str
    scheduling_seconds: float


def _build(number: int, target: lt.Target, options: dict) -> Built:
    start = time.process_time()
    sch = _jobs[number]()
    seconds = time.process_time() - start
    return Built(lt.build(sch, target, **options), sch.explain(), seconds)


def _finished(
    jobs: Mapping[Key, Callable[[], lt.Schedule]], build: Callable[..., object], *arguments: object
) -> dict[Key, Future]:
    _jobs[:] = jobs.values()
    workers = min(len(jobs), multiprocessing.cpu_count())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        return {key: pool.submit(build, number, *arguments) for number, key in enumerate(jobs)}


def built_in_parallel(
    jobs: Mapping[Key, Callable[[], lt.Schedule]], target: lt.Target, **options: bool
) -> dict[Key, Built]:
    """The jobs run in forked processes, which cannot use the GPU."""
    return {key: job.result() for key, job in _finished(jobs, _build, target, options).items()}


def described(error: BaseException) -> str:
    """One line: what was raised, and where."""
    text = " ".join(str(error).split())[:600]
    places = [f" ({at.filename}:{at.lineno})" for at in traceback.extract_tb(error.__traceback__)]
    return f"{type(error).__name__}: {text}{''.join(places[-1:])}"


def _attempt(number: int, target: lt.Target) -> Built | str:
    try:
        built = _build(number, target, {})
        if target.kind == "cuda":  # Otherwise NVRTC would first run, and fail, in the pickling.
            built.kernel.get_cubin()
    except Exception as error:
        return described(error)
    return built


def attempted_in_parallel(
    jobs: Mapping[Key, Callable[[], lt.Schedule]], target: lt.Target
) -> dict[Key, Built | str]:
    """`built_in_parallel`, but a job that fails gives the reason, and the others go on."""
    return {
        key: described(error) if (error := job.exception()) else job.result()
        for key, job in _finished(jobs, _attempt, target).items()
    }
