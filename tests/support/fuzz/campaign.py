"""Many seeds, on several processes, for a limited time."""

import argparse
import multiprocessing
import operator
import time
from collections import Counter, deque
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from functools import partial

CHUNK = 4  # seeds handed to a process at once


@dataclass
class Findings:
    tally: object
    finished: int = 0
    faults: list[str] = field(default_factory=list)

    def add(self, other):
        for name, counts in vars(other.tally).items():
            if isinstance(counts, Counter):
                getattr(self.tally, name).update(counts)
        self.finished += other.finished
        self.faults += other.faults


def seed_range(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end) if end else int(first) + 1)


def add_options(parser):
    parser.add_argument("--seeds", type=seed_range, default=range(100), metavar="A:B")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes to use")
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), metavar="S", help="start no seed after this"
    )


def run_built_campaign(description, tally_class, try_seed):
    """The command line of a campaign whose tally takes a GPU target, and whether to be verbose."""
    parser = argparse.ArgumentParser(description=description)
    add_options(parser)
    parser.add_argument("--gpu", action="store_true", help='run on "cuda", not on "cuda-sim"')
    parser.add_argument("--verbose", action="store_true", help="show refusals and faults in full")
    options = parser.parse_args()
    new_tally = partial(tally_class, "cuda" if options.gpu else "cuda-sim", options.verbose)
    return run_campaign(options, new_tally, try_seed)


def run_campaign(options, new_tally, try_seed):
    """`try_seed(seed, tally)` returns the text of a fault, or None. Gives the exit status."""
    start = time.time()
    seeds, job = options.seeds, (new_tally, try_seed, start + options.seconds)
    chunks = [seeds[first : first + CHUNK] for first in range(0, len(seeds), CHUNK)]
    if options.jobs > 1:
        parts = _in_processes(deque(chunks), job, options.jobs)
    else:
        parts = (_run_chunk(chunk, *job) for chunk in chunks)
    total = Findings(new_tally())
    for part in parts:
        total.add(part)
        for fault in part.faults:
            print(fault, flush=True)
    left = len(seeds) - total.finished
    print(total.tally)
    print(
        f"{total.finished} schedules, {len(total.faults)} faults, in {time.time() - start:.0f} s"
        + (f"; {left} of the {len(seeds)} seeds did not finish" if left else "")
    )
    return 1 if total.faults else 0


def _run_chunk(seeds, new_tally, try_seed, deadline):
    found = Findings(new_tally())
    for seed in seeds:
        if time.time() >= deadline:
            break
        try:
            fault = try_seed(seed, found.tally)
        except Exception as error:  # in drawing the program; the other seeds still count
            fault = f"seed {seed}: {type(error).__name__} before the first step: {error}"
        found.finished += 1
        found.faults += [fault] if fault else []
    return found


def _in_processes(chunks, job, jobs):
    """A process that dies takes its pool along; the seeds then running count as one fault."""
    new_tally, _, deadline = job
    spawn = multiprocessing.get_context("spawn")  # a CUDA context does not survive a fork
    while chunks and time.time() < deadline:
        running = {}
        with ProcessPoolExecutor(jobs, mp_context=spawn) as pool:
            try:
                while running or (chunks and time.time() < deadline):
                    while chunks and len(running) < jobs and time.time() < deadline:
                        running[pool.submit(_run_chunk, chunks[0], *job)] = chunks[0]
                        chunks.popleft()
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        yield future.result()
                        del running[future]
            except BrokenProcessPool:
                lost = sorted(running.values(), key=operator.attrgetter("start"))
                names = ", ".join(f"{chunk.start}:{chunk.stop}" for chunk in lost)
                yield Findings(new_tally(), faults=[f"a process died in one of the seeds {names}"])
