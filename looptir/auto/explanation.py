"""The record of what was chosen, and the text of `sch.explain()`."""

from __future__ import annotations

import inspect
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from looptir.auto.state import Option
from looptir.ir.errors import LooptirError


class TensorCoreWarning(UserWarning):
    """A GEMM was scheduled on CUDA cores. The message says why, and what would fix it."""


class FusionWarning(UserWarning):
    """The scores of a softmax between GEMMs go to memory. The message says why, and what to do."""


class ParallelismWarning(UserWarning):
    """A long nest was left on one thread, or on far too few. The message says what to do."""


def warn(warning: Warning) -> None:
    """At the user's line. Python shows a text once for each line, so one of ours would hide the
    same loss in a second function."""
    frame, level = inspect.currentframe(), 1
    while frame and str(frame.f_globals.get("__name__")).startswith("looptir."):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)


@dataclass(frozen=True)
class Refusal:
    option: Option
    error: LooptirError
    epilogue: tuple[str, ...]  # the blocks that it had folded in, if it may do without them

    @property
    def why(self) -> str:
        """On one line, without the script."""
        headline, why = self.error.headline.partition("\n")[0], " ".join(self.error.why.split())
        return f"{headline}: {why}" if why else headline

    def __str__(self) -> str:
        folded = f", with {', '.join(self.epilogue)} folded in" if self.epilogue else ""
        return f"{self.option.description}{folded}. {self.why}"


@dataclass(frozen=True)
class Decision:
    """How one kernel came about."""

    name: str  # of the block that the rules were asked about
    blocks: tuple[str, ...]  # of the program, that ended up in the kernel
    subject: str  # what the nest was recognised as
    options: Sequence[Option]
    chosen: Option
    refused: tuple[Refusal, ...]
    warnings: tuple[Warning, ...]
    position: int = 0  # among the kernels, once all are known


def describe(heading: str, inlined: Sequence[str], decisions: Sequence[Decision], unit: str) -> str:
    lines = [heading]
    if inlined:
        lines.append(_field("inlined", f"{', '.join(inlined)}: cheaper to compute than to store"))
    for number, decision in enumerate(sorted(decisions, key=lambda d: d.position), 1):
        lines += [
            f"{unit} {number}: {', '.join(decision.blocks)}",
            _field("is", decision.subject),
            *(_field("refused", str(refusal)) for refusal in decision.refused),
            _field("chosen", decision.chosen.description),
            _field("why", decision.chosen.reason),
            *(_field("warning", str(warning)) for warning in decision.warnings),
        ]
    return "\n".join(lines)


def _field(label: str, text: str) -> str:
    margin = f"  {label}:".ljust(11)
    return textwrap.fill(text, 100, initial_indent=margin, subsequent_indent=" " * len(margin))
