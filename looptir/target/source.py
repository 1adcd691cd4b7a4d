"""An emitted source file, and the breaking of its long lines."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass

from looptir.ir.lowered.helper import Helper

WIDTH = 100
_CONTINUATION = "    "
# A line breaks before one of these, the loosest first.
_OPERATORS = (
    ("?", ":"), ("||",), ("&&",), ("|", "^", "&"), ("==", "!=", "<", "<=", ">", ">="),
    ("<<", ">>"), ("+", "-"), ("*", "/", "%"),
)  # fmt: skip
_TIGHTNESS = {op: rank for rank, ops in enumerate(_OPERATORS, start=1) for op in ops}


@dataclass(frozen=True, slots=True)
class Source:
    helpers: tuple[Helper, ...]  # each after those it needs
    kernels: str

    @property
    def prelude(self) -> str:
        return "".join(f"{helper.source.strip()}\n\n" for helper in self.helpers)

    @property
    def text(self) -> str:
        return self.prelude + self.kernels


def c_string(text: str) -> str:
    """A C string. Octal escapes end by themselves, where hexadecimal ones run on."""
    escaped = re.sub(
        rb'[^ -~]|["\\]', lambda byte: b"\\%03o" % ord(byte[0]), text.encode(errors="replace")
    )
    return f'"{escaped.decode()}"'


def wrap(indent: str, code: str) -> list[str]:
    """`code` in lines of about `WIDTH`, broken as far outside its brackets as will do."""
    if len(indent) + len(code) <= WIDTH:
        return [indent + code]
    breaks = _breaks(code)
    lines: list[str] = []
    start, margin = 0, indent
    while True:
        room = max(WIDTH - len(margin), WIDTH // 2)
        ahead = [place for place in breaks if place > start]
        if len(code) - start <= room or not ahead:
            return [*lines, margin + code[start:]]
        fitting = [place for place in ahead if place - start <= room] or ahead[:1]
        worthwhile = [place for place in fitting if place - start >= room // 4] or fitting
        end = min(reversed(worthwhile), key=breaks.__getitem__)
        lines.append(margin + code[start:end])
        start, margin = end + 1, indent + _CONTINUATION


def _breaks(code: str) -> dict[int, tuple[int, int]]:
    """The spaces that a line may end at, each with its bracket depth and operator's tightness."""
    breaks = {}
    words = code.split(" ")
    position, depth = -1, 0
    for word, following in itertools.pairwise(words):
        position += len(word) + 1
        depth += sum(map(word.count, "([")) - sum(map(word.count, ")]"))
        if word == "=" or word.endswith((",", ";")):
            breaks[position] = (depth, 0)
        elif following in _TIGHTNESS:
            breaks[position] = (depth, _TIGHTNESS[following])
    return breaks
