"""What a command has to say, for a person and for a program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Outcome:
    text: str
    data: Mapping[str, object]  # what --json prints
    exit_code: int = 0


def table(rows: Mapping[str, object]) -> str:
    width = max(map(len, rows)) + 2
    return "\n".join(f"{label:{width}}{value}" for label, value in rows.items())
