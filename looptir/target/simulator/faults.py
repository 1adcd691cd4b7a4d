"""Turns the engine's account of a fault into a message that quotes the emitted source."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

from looptir.target.simulator.build import SOURCE_NAME

_MARKER = re.compile(r"\{(line|code|array):(\d+)(?::(\d+))?\}")


def explain(fault: str, kernel: str, text: str, library: Path) -> str:
    lines = text.split("\n")
    quoted: set[int] = set()

    def resolve(marker: re.Match[str]) -> str:
        kind, value = marker[1], int(marker[2])
        number = _line_of_code(library, value) if kind == "code" else value
        if number is None or not 1 <= number <= len(lines):
            return "an unknown line (addr2line, from binutils, could not find it)"
        quoted.add(number)
        if kind == "array":
            return _indexed_array(lines[number - 1], int(marker[3]))
        return f"line {number}"

    kind, _, account = _MARKER.sub(resolve, fault.strip()).partition(": ")
    quotes = "".join(f"\n{number:6} | {lines[number - 1].strip()}" for number in sorted(quoted))
    return f"{kind} in kernel {kernel}: {account}{quotes}"


def _line_of_code(library: Path, offset: int) -> int | None:
    """The outermost line of those that were inlined into each other at this instruction."""
    command = ["addr2line", "--inlines", "--exe", str(library), hex(offset)]
    try:
        frames = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    except OSError:
        return None
    numbers = re.findall(rf"{re.escape(SOURCE_NAME)}:(\d+)", frames)
    return int(numbers[-1]) if numbers else None


def _indexed_array(line: str, column: int) -> str:
    """The array whose subscript a compiler points at: GCC at its `]`, clang at its name."""
    if name := re.match(r"(\w+)\[", line[column - 1 :]):
        return name[1]
    opened: list[int] = []
    for position, character in enumerate(line[: column - 1]):
        if character == "[":
            opened.append(position)
        elif character == "]" and opened:
            opened.pop()
    name = re.search(r"\w+$", line[: opened[-1]]) if opened else None
    return name[0] if name else "local"
