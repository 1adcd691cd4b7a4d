"""The command line that the GPU benchmarks share: suites by name, a table, and a JSON file."""

from __future__ import annotations

import argparse
import json
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch


@dataclass(frozen=True)
class Row:
    case: str
    schedule: str
    microseconds: float
    peer_microseconds: float
    error: float
    remark: str = ""
    others: Mapping[str, float] = field(default_factory=dict)  # more contenders' microseconds
    faults: Sequence[str] = ()

    @property
    def speedup(self) -> float:
        return self.peer_microseconds / self.microseconds

    def __str__(self) -> str:
        others = "".join(f"{name} {time:.1f} µs  " for name, time in self.others.items())
        return (
            f"{self.case:38} {self.microseconds:8.1f} µs  peer {self.peer_microseconds:8.1f} µs  "
            f"{self.speedup:.3f}×  error {self.error:.0e}  {others}{self.remark}  {self.schedule}"
        )


def parser_for(suites: Iterable[str], description: str) -> argparse.ArgumentParser:
    known = list(suites)

    def suite(name: str) -> str:
        if name not in known:
            raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(known)}")
        return name

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("suites", nargs="*", type=suite, metavar="SUITE", help=", ".join(known))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def _summary(rows: list[Row]) -> str:
    timed, parts = [row for row in rows if not math.isnan(row.speedup)], []
    if timed:
        mean = statistics.geometric_mean(row.speedup for row in timed)
        worst = min(timed, key=lambda row: row.speedup)
        parts.append(f"geometric mean {mean:.3f}×, least {worst.speedup:.3f}× ({worst.case})")
    if failed := sum(bool(row.faults) for row in rows):
        parts.append(f"{failed} of {len(rows)} FAILED, and {len(rows) - len(timed)} have no ratio")
    return "; ".join(parts)


def run_suites(
    suites: Mapping[str, Callable[[], Iterable[Row]]], options: argparse.Namespace
) -> list[Row]:
    results = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "suites": {}}
    print(f"{results['device']}, PyTorch {results['torch']}")
    everything = []
    for name in options.suites or suites:
        print(f"\n{name}")
        rows = []
        for row in suites[name]():
            print(row, flush=True)
            rows.append(row)
        print(_summary(rows))
        everything += rows
        results["suites"][name] = [asdict(row) for row in rows]
        if options.json:
            options.json.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    print(f"\nall {len(everything)}: {_summary(everything)}")
    return everything
