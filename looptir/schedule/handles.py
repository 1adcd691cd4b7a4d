"""What a schedule hands out to name a block, a loop or a sampled number."""

from __future__ import annotations

from dataclasses import dataclass

from looptir.ir.expr import Var


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class BlockRV:
    """A block. It stays valid until a step removes the block."""

    function: str
    uid: int
    name: str  # when the handle was made

    def __repr__(self) -> str:
        return f"<block {self.name}>"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class LoopRV:
    """A loop. It stays valid until a step replaces the loop.

    `sample_compute_location` may also give one with no variable, named "root" or "inline".
    """

    function: str
    var: Var | None
    name: str

    def __repr__(self) -> str:
        return f"<loop {self.name}>"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class ExprRV:
    """A sampled integer. A trace that uses it follows the sample, and not this value."""

    value: int

    def __repr__(self) -> str:
        return f"<sample {self.value}>"


Handle = BlockRV | LoopRV | ExprRV
