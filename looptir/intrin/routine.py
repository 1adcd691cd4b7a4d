"""A user's intrinsic after lowering: a helper whose two bodies are still IR."""

from __future__ import annotations

from dataclasses import dataclass

from looptir.ir.expr import Buffer, Var
from looptir.ir.helper import Helper
from looptir.ir.stmt import Stmt


@dataclass(frozen=True, slots=True, kw_only=True)
class Routine(Helper):
    """The source printers spell it. `source` is the user's own C text, which goes before it."""

    params: tuple[Buffer | Var, ...]
    body: Stmt  # from `impl`
    stand_in: Stmt  # from `desc`: what the simulator runs
