"""Counting through a circular buffer."""

from __future__ import annotations

from dataclasses import dataclass

from looptir.ir import make
from looptir.ir.dtype import INT32
from looptir.ir.expr import Buffer, Const, Expr, Load, Var
from looptir.ir.stmt import Declare, If, Let, Stmt, Store, seq


def scalar(name: str) -> Buffer:
    return Buffer(name, (), INT32, "local")


@dataclass(frozen=True)
class Position:
    """A stage of the circular buffers, and the parity of its laps. It runs on from tile to tile."""

    stage: Buffer
    phase: Buffer
    depth: int

    @staticmethod
    def named(prefix: str, depth: int) -> Position:
        return Position(scalar(f"{prefix}_stage"), scalar(f"{prefix}_phase"), depth)

    def declared(self, body: Stmt) -> Stmt:
        for counter in (self.phase, self.stage):
            body = Declare(counter, seq([Store(counter, (), Const(0)), body]))
        return body

    def advance(self) -> Stmt:
        stage, phase = Load(self.stage, ()), Load(self.phase, ())
        lap = [Store(self.stage, (), Const(0)), Store(self.phase, (), make.binary("^", phase, 1))]
        step = Store(self.stage, (), make.add(stage, 1))
        return seq([step, If(make.equal(stage, self.depth), seq(lap))])

    def skip(self, steps: Expr) -> Stmt:
        total = Var("position")
        laps = make.binary("&", make.binary("truncdiv", total, self.depth), 1)
        moves = [
            Store(self.phase, (), make.binary("^", Load(self.phase, ()), laps)),
            Store(self.stage, (), make.binary("truncmod", total, self.depth)),
        ]
        return Let(total, make.add(Load(self.stage, ()), make.cast(INT32, steps)), seq(moves))
