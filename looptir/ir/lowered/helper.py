"""Device functions that emitted code calls."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Helper:
    """A C++ definition that a source file includes only if it uses it.

    The simulator compiles `simulated` in place of `source`, which is otherwise portable C++.
    """

    name: str
    source: str
    simulated: str | None = None
    needs: tuple[Helper, ...] = ()
    min_arch: int = 0  # as in 89 for sm_89
    only_arch: str | None = None  # for what a single architecture has, as in "sm_90a"
    feature: str = ""  # what to call it when the target lacks it
    tensor_core: str = ""  # the instruction's name, if it runs on tensor cores


@dataclass(frozen=True, slots=True, eq=False)
class CommitGroup:
    """A way to complete: instructions are committed in groups, which finish in order."""

    name: str
    commit: Helper
    wait: Helper  # its template argument is how many groups may stay in flight
    begin: Helper | None = None
    pin: Helper | None = None  # set if it works on registers, which the compiler must not move
    keep: Helper | None = None  # holds an operand in its registers up to this point
    delay: Helper | None = None  # holds later waits back until a tile is partly computed
    by_leader: bool = False  # one lane issues, commits and waits
