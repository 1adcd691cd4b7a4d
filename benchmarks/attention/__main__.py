"""Attention by the rules, beside PyTorch's: `python -m benchmarks.attention [SUITE ...]`."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial

import looptir as lt
from benchmarks.attention import cases, peers
from benchmarks.attention.cases import Case, Loss
from benchmarks.attention.contest import Gpu, Outcome, Referee, warm_caches
from benchmarks.building import Built, attempted_in_parallel
from benchmarks.suites import Row, parser_for, run_suites
from looptir.auto import candidates

OURS = "looptir"


@dataclass(frozen=True)
class AttentionRow(Row):
    """A time or an error that could not be measured is NaN."""

    peer: str = ""
    peer_error: float = math.nan
    flop: int = 0
    sizes: Mapping[str, object] = field(default_factory=dict)
    unsupported: Mapping[str, str] = field(default_factory=dict)
    candidates: Sequence[str] = ()

    def __str__(self) -> str:
        others = [f"{name} {time:.1f} µs" for name, time in self.others.items()]
        others += [f"{name} unsupported ({why})" for name, why in self.unsupported.items()]
        rate = self.flop / self.microseconds / 1e6
        head = (
            f"{self.case:36} {self.microseconds:8.1f} µs {rate:4.0f} "
            f"TFLOP/s  {self.speedup:.3f}× {self.peer or 'no peer':8} error {self.error:.1e}, "
            f"peer's {self.peer_error:.1e}  {', '.join(others)}"
        )
        lines = [f"{self.remark}: {self.schedule}"] if self.schedule else []
        lines += [*self.candidates, *(f"FAILED {fault}" for fault in self.faults)]
        return "\n    ".join([head, *lines])


class NoSuchCandidate(Exception):
    pass


def scheduled(case: Case, number: int, target: lt.Target) -> lt.Schedule:
    """The rules' choice, or one after it. Its explanation is cut down to one line."""
    if number == 0:
        sch = lt.auto_schedule(case.func(), target)
        lines = re.sub(r"\n {11}", " ", sch.explain())
        sch.explanation = "; ".join(re.findall(r"^  chosen: +(.*)", lines, re.MULTILINE))
        return sch
    for candidate in itertools.islice(candidates(case.func(), target), number, None):
        sch = candidate.schedule()
        sch.explanation = candidate.description
        return sch
    raise NoSuchCandidate("the rules offer no more")


def row_of(case: Case, built: Mapping[str, Built | str], outcome: Outcome) -> AttentionRow:
    times, faults = outcome.microseconds, dict(outcome.faults)
    others = {name: time for name, time in times.items() if name not in built}
    peer = min(others, key=others.get, default="")
    if not peer:
        faults["the peers"] = "none ran, so there is nothing to compare with"
    for name in times.keys() & built.keys() if peer else ():
        for ours, theirs in zip(outcome.errors[name], outcome.errors[peer], strict=True):
            if ours > 2 * theirs:
                faults[name] = f"an error of {ours:.1e} is over twice {peer}'s {theirs:.1e}"

    def line(name: str, build: Built | str) -> str:
        if isinstance(build, str):  # The rules may offer fewer, or offer what is then refused.
            return f"{name}: not built: {build}"
        ratio = others.get(peer, math.nan) / (time := times.get(name, math.nan))
        return f"{name}: {time:8.1f} µs  {ratio:.3f}×  {build.explanation}"

    chosen = built[OURS]
    if isinstance(chosen, str):
        faults[OURS], chosen = f"not built: {chosen}", None
    return AttentionRow(
        case=str(case),
        schedule=chosen.explanation if chosen else "",
        microseconds=times.get(OURS, math.nan),
        peer_microseconds=others.get(peer, math.nan),
        error=max(outcome.errors.get(OURS, [math.nan])),
        remark=f"scheduled in {chosen.scheduling_seconds:.1f} s" if chosen else "",
        others=others,
        faults=[f"{name}: {why}" for name, why in faults.items()],
        peer=peer,
        peer_error=max(outcome.errors.get(peer, [math.nan])),
        flop=case.flop,
        sizes=asdict(case),
        unsupported=outcome.unsupported,
        candidates=[line(*pair) for pair in built.items() if pair[0] != OURS],
    )


def _options(arguments: Sequence[str] | None) -> tuple[argparse.Namespace, dict[str, list[Case]]]:
    parser, known = parser_for(cases.suites(), __doc__), ",".join(peers.OF_ATTENTION)
    add = parser.add_argument
    add("--peers", default=known, metavar="A,B", help=f"some of {known}; flex compiles slowly")
    add("--only", default="", metavar="TEXT", help="a part of the cases' names; x stands for ×")
    add(
        "--rounds", type=int, default=61, metavar="N", help="of timing; fewer leave the card cooler"
    )
    add(
        "--candidates", type=int, default=0, metavar="N", help="also time the rules' next N choices"
    )
    add("--seed", type=int, default=0, help="of the sizes in the suite fresh")
    options = parser.parse_args(arguments)
    options.peers = options.peers.split(",")
    if not set(options.peers) <= set(peers.OF_ATTENTION):
        parser.error(f"--peers takes some of {known}")
    if options.rounds < 1 or options.candidates < 0:
        parser.error("--rounds is at least 1, and --candidates at least 0")
    every, text = cases.suites(options.seed), options.only.replace("x", "×")
    chosen = {name: [c for c in every[name] if text in str(c)] for name in options.suites or every}
    options.suites = [name for name in chosen if chosen[name]]
    if not options.suites:
        parser.error(f"no case has {options.only!r} in its name")
    return options, {name: chosen[name] for name in options.suites}


def main(gpu: Gpu, arguments: Sequence[str] | None = None) -> int:
    options, suites = _options(arguments)
    everything = list(itertools.chain(*suites.values()))
    names = [OURS, *(f"candidate {n + 1}" for n in range(options.candidates))]
    target, start = lt.Target(gpu.target), time.perf_counter()

    def peers_of(case: Case) -> dict[str, peers.Peer]:
        chosen = {name: peers.OF_ATTENTION[name] for name in options.peers}
        return peers.OF_LOSS if isinstance(case, Loss) else chosen

    def suite(name: str) -> Iterator[Row]:
        for case in suites[name]:
            own = {name: built[case, name] for name in names}
            kernels = {
                name: build.kernel for name, build in own.items() if isinstance(build, Built)
            }
            yield row_of(case, own, referee.outcome(case, kernels | peers_of(case), options.rounds))

    # Cases compile side by side, so a pool of Inductor's own in each process would only crowd them.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with contextlib.closing(Referee(gpu)) as referee:  # It starts up during the builds.
        jobs = {
            (case, name): partial(scheduled, case, number, target)
            for case in everything
            for number, name in enumerate(names)
        }
        built = attempted_in_parallel(jobs, target)
        print(f"{len(jobs)} builds done at {time.perf_counter() - start:.0f} s", flush=True)
        pairs = ((case, peer) for case in everything for peer in peers_of(case).values())
        warm_caches((pair for pair in pairs if pair[1] in peers.SLOW_TO_COMPILE), gpu)
        print(f"peers ready at {time.perf_counter() - start:.0f} s", flush=True)
        rows = run_suites({name: partial(suite, name) for name in suites}, options)
    return int(any(row.faults for row in rows))


if __name__ == "__main__":
    sys.exit(main(Gpu()))
