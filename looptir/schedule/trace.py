"""The steps that a schedule has taken, as data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from looptir.ir.expr_printer import quoted
from looptir.ir.layout import Layout
from looptir.schedule.handles import BlockRV, ExprRV, Handle, LoopRV

FORMAT_VERSION = 1
_PREFIXES = {BlockRV: "b", LoopRV: "l", ExprRV: "v"}


@dataclass(frozen=True, slots=True)
class Step:
    """`results = sch.method(*args, **keywords)`."""

    method: str
    args: tuple[object, ...] = ()
    keywords: Mapping[str, object] = field(default_factory=dict)
    results: Handle | tuple[Handle, ...] | None = None

    @property
    def handles(self) -> tuple[Handle, ...]:
        if isinstance(self.results, tuple):
            return self.results
        return () if self.results is None else (self.results,)


def leaves(value: object) -> Iterator[object]:
    """`value`, or what its nested lists hold."""
    if isinstance(value, tuple | list):
        for member in value:
            yield from leaves(member)
    else:
        yield value


def value_text(value: object, name_of: Callable[[Handle], str]) -> str:
    """An argument as Python."""
    if isinstance(value, Handle):
        return name_of(value)
    if isinstance(value, tuple | list):
        members = ", ".join(value_text(member, name_of) for member in value)
        names_buffer = len(value) == 2 and isinstance(value[0], str) and type(value[1]) is int
        return f"({members})" if names_buffer else f"[{members}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, Layout):
        return f"T.{value!r}"
    return quoted(value) if isinstance(value, str) else str(value)


class Trace:
    """A list of schedule steps. Immutable."""

    def __init__(self, steps: Sequence[Step] = ()) -> None:
        self.steps = tuple(steps)

    def __len__(self) -> int:
        return len(self.steps)

    def as_python(self) -> list[str]:
        """One line for each step."""
        names: dict[Handle, str] = {}
        lines = []
        for step in self.steps:
            arguments = [value_text(value, names.__getitem__) for value in step.args]
            arguments += [
                f"{k}={value_text(v, names.__getitem__)}" for k, v in step.keywords.items()
            ]
            for handle in step.handles:
                names[handle] = f"{_PREFIXES[type(handle)]}{len(names)}"
            targets = ", ".join(names[handle] for handle in step.handles)
            if isinstance(step.results, tuple) and len(step.results) == 1:
                targets = f"({targets},)"
            call = f"sch.{step.method}({', '.join(arguments)})"
            lines.append(f"{targets} = {call}" if targets else call)
        return lines

    def __str__(self) -> str:
        body = self.as_python()
        lines = [f"# looptir trace, format version {FORMAT_VERSION}"]
        if any("T." in line for line in body):
            lines += ["from looptir.script import tir as T", "", ""]
        lines += ["def apply_trace(sch):", *(f"    {line}" for line in body or ["pass"])]
        return "\n".join(lines)

    __repr__ = __str__

    def show(self) -> None:
        print(self)
