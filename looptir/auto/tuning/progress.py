"""How a tuning run is going."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from looptir.auto.tuning.records import Status, Trial

_QUIET_SECONDS = 10  # in a log, between lines that report no new best


@dataclass(frozen=True, slots=True)
class Progress:
    """Reported after each trial, once that is safe in the database."""

    trial: Trial
    best: Trial | None
    counts: Mapping[Status, int]  # of the space's trials, earlier runs' included
    wanted: int
    elapsed: float  # seconds

    def __str__(self) -> str:
        failures = (f", {count} {kind}" for kind, count in self.counts.items() if kind != "ok")
        best = f"{duration(self.best.seconds)}: {self.best.label}" if self.best else "none yet"
        done = f"{sum(self.counts.values())}/{self.wanted} trials"
        return f"[{self.elapsed:3.0f} s] {done}{''.join(failures)}; best {best}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "no time"
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.4g} {unit}"


class Display:
    """In a terminal, one line that is rewritten. Elsewhere, a line for each piece of news."""

    def __init__(self) -> None:
        self._rewrites = sys.stderr.isatty()
        self._last: Progress | None = None
        self._shown: Progress | None = None

    def __call__(self, progress: Progress) -> None:
        self._last, shown = progress, self._shown
        if self._rewrites:
            line = str(progress)[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
        elif (
            shown is None
            or progress.best != shown.best
            or progress.elapsed > shown.elapsed + _QUIET_SECONDS
        ):
            self._shown = progress
            print(progress, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._last is not self._shown:
            print("" if self._rewrites else self._last, file=sys.stderr, flush=True)
