"""Checking and timing one case's contenders, in a process that a bad kernel may take down."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import traceback
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import torch

import looptir as lt
from benchmarks.attention.cases import Case
from benchmarks.attention.exact import Tensors, errors_of, exact_samples, operands
from benchmarks.attention.peers import Peer, Unsupported, launcher
from benchmarks.building import described
from benchmarks.timing import copies_to_miss_l2, median_microseconds

Contenders = Mapping[str, lt.Module | Peer]
WHOLE_CASE = "the case"
_WRONG = 0.05  # an error that no rounding explains
_SPAWN = multiprocessing.get_context("spawn")  # A CUDA context does not survive a fork.


class Gpu:
    """All that the benchmark asks of the machine."""

    device, target = "cuda", "cuda"
    kernel_seconds, other_seconds = 15, 180  # before a step is taken to hang
    copies = staticmethod(copies_to_miss_l2)
    microseconds = staticmethod(median_microseconds)

    def start(self) -> None:
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.

    def wait(self) -> None:
        torch.cuda.synchronize()


@dataclass
class Outcome:
    """By contender."""

    microseconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, tuple[float, ...]] = field(default_factory=dict)  # of each result
    unsupported: dict[str, str] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)


def _launch(
    contender: lt.Module | Peer, case: Case, copies: list[tuple[Tensors, Tensors]], device: str
) -> Callable[[int], Tensors]:
    if isinstance(contender, lt.Module):
        for output in copies[0][1]:
            output.fill_(math.nan)

        def ours(copy: int) -> Tensors:
            inputs, outputs = copies[copy]
            contender(*inputs, *outputs)
            return outputs

        return ours
    forward, kept = contender(case, device), {}
    calls = [launcher(forward, case, inputs) for inputs, _ in copies]

    def theirs(copy: int) -> Tensors:
        # A peer allocates its results. Holding them for each copy makes it miss L2 as ours does.
        kept[copy] = calls[copy]()
        return kept[copy]

    return theirs


def measured(
    gpu: Gpu, case: Case, contenders: Contenders, rounds: int, begin: Callable[[str], None]
) -> Outcome:
    """`begin` hears whose turn it is, so that a crash or a hang can be put down to someone."""
    outcome, launches = Outcome(), {}
    first = operands(case, gpu.device)
    exact = exact_samples(case, first[0])
    count = gpu.copies(sum(x.nbytes for part in first for x in part))
    copies = [first, *([[x.clone() for x in part] for part in first] for _ in range(count - 1))]
    gpu.wait()
    for name, contender in contenders.items():
        begin(name)
        try:
            launch = _launch(contender, case, copies, gpu.device)
            errors = outcome.errors[name] = errors_of(case, launch(0), exact)
        except Unsupported as reason:
            outcome.unsupported[name] = str(reason)
            continue
        except Exception as error:
            gpu.wait()  # If the context is lost, this raises, and the process ends.
            outcome.faults[name] = described(error)
            continue
        if all(error < _WRONG for error in errors):
            gpu.microseconds({name: launch}, count, 1)  # A capture that fails does so in its turn.
            launches[name] = launch
        else:
            outcome.faults[name] = f"wrong result, error {', '.join(f'{e:.1e}' for e in errors)}"
    begin(WHOLE_CASE)
    if launches:
        outcome.microseconds = gpu.microseconds(launches, count, rounds)
    return outcome


def _serve(pipe: Connection, gpu: Gpu) -> None:
    try:
        gpu.start()
        while True:
            pipe.send(measured(gpu, *pipe.recv(), pipe.send))
    except Exception as error:
        traceback.print_exc()
        pipe.send(RuntimeError(described(error)))


class Referee:
    """Runs cases in a second process. If that fails, a new one retries without the culprit."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = _SPAWN.Pipe()
        self._process = _SPAWN.Process(target=_serve, args=(theirs, self._gpu))
        self._process.start()
        theirs.close()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def outcome(self, case: Case, contenders: Contenders, rounds: int) -> Outcome:
        turn = WHOLE_CASE
        try:
            self._pipe.send((case, contenders, rounds))
            while isinstance(message := self._next(contenders.get(turn)), str):
                turn = message
        except (EOFError, OSError):
            message = RuntimeError("its process died")
        if isinstance(message, Outcome):
            return message
        self.close()
        self._start()
        rest = {name: contender for name, contender in contenders.items() if name != turn}
        outcome = Outcome() if turn == WHOLE_CASE else self.outcome(case, rest, rounds)
        outcome.faults[turn] = str(message)
        return outcome

    def _next(self, running: object) -> str | Outcome | RuntimeError:
        gpu = self._gpu
        seconds = gpu.kernel_seconds if isinstance(running, lt.Module) else gpu.other_seconds
        if self._pipe.poll(seconds):
            return self._pipe.recv()
        return RuntimeError(f"it did not finish in {seconds} s")


def _compile(case: Case, peer: Peer, device: str) -> None:
    with contextlib.suppress(Exception):  # It will fail again in its turn, and be reported then.
        launcher(peer(case, device), case, operands(case, device)[0])()
    torch.cuda.empty_cache()


def warm_caches(jobs: Iterable[tuple[Case, Peer]], gpu: Gpu) -> None:
    """Run each peer once, many at a time, which leaves its kernels in Inductor's cache on disk."""
    if len(jobs := list(jobs)) > 1:
        with ProcessPoolExecutor(min(len(jobs), multiprocessing.cpu_count(), 16), _SPAWN) as pool:
            for job in jobs:
                pool.submit(_compile, *job, gpu.device)
