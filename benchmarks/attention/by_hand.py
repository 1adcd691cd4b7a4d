"""What each hand step is worth, beside cuDNN: `python -m benchmarks.attention.by_hand`."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

import looptir as lt
from benchmarks.attention import peers
from benchmarks.attention.cases import Attention
from benchmarks.attention.contest import Gpu, Referee
from benchmarks.building import attempted_in_parallel
from benchmarks.suites import Row, parser_for, run_suites
from examples.attention.program import Problem
from examples.attention.with_wgmma import Config, schedule_online, schedule_textbook

OPTIONS = ("skip_masked", "fast_math", "rotate", "ping_pong", "lazy", "q_in_registers")
PEER = "cudnn"


def schedules(p: Problem, sm_count: int) -> dict[str, partial[lt.Schedule]]:
    config = Config(**dict.fromkeys(OPTIONS, False))
    configs = {"fused, with a producer": config}
    for option in OPTIONS[not p.causal :]:
        configs[f"+ {option}"] = config = replace(config, **{option: True})
    configs["+ clusters of 2"] = replace(config, cluster=2)
    found = {name: partial(schedule_textbook, p, c, sm_count) for name, c in configs.items()}
    return found | {"hand-written online softmax": partial(schedule_online, p, config, sm_count)}


def _contender(kernel: lt.Module, case: Attention, device: str) -> peers.Forward:
    """The examples have no batch axis."""

    def forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(q)
        kernel(q[0], k[0], v[0], out[0])
        return out

    return forward


def suite(gpu: Gpu, p: Problem, rounds: int) -> Iterator[Row]:
    target, case = lt.Target(gpu.target), Attention(1, p.heads, p.length, p.size, p.causal)
    built = attempted_in_parallel(schedules(p, target.sm_count), target)
    ours = {n: partial(_contender, x.kernel) for n, x in built.items() if not isinstance(x, str)}
    with contextlib.closing(Referee(gpu)) as referee:
        outcome = referee.outcome(case, ours | {PEER: peers.OF_ATTENTION[PEER]}, rounds)
    peer = outcome.microseconds.get(PEER, math.nan)
    for name, build in built.items():
        time = outcome.microseconds.get(name, math.nan)
        fault = build if isinstance(build, str) else outcome.faults.get(name)
        remark = f"FAILED {fault}" if fault else f"{case.flop / time / 1e6:4.0f} TFLOP/s"
        error = max(outcome.errors.get(name, [math.nan]))
        yield Row(str(p), name, time, peer, error, remark, faults=[fault] if fault else [])


def main(gpu: Gpu, arguments: Sequence[str] | None = None) -> int:
    problems = {"plain": Problem(64, 4096, 128), "causal": Problem(64, 4096, 128, causal=True)}
    parser = parser_for(problems, __doc__)
    parser.add_argument("--rounds", type=int, default=61, metavar="N", help="of timing")
    options = parser.parse_args(arguments)
    suites = {name: partial(suite, gpu, p, options.rounds) for name, p in problems.items()}
    return int(any(row.faults for row in run_suites(suites, options)))


if __name__ == "__main__":
    sys.exit(main(Gpu()))
