"""Random numbers that are a pure function of a seed and a position, so no schedule changes them."""

from __future__ import annotations

import math

from looptir.ir import make
from looptir.ir.builder.maths import Function
from looptir.ir.builder.operators import Symbolic, to_integer
from looptir.ir.dtype import FLOAT32, UINT32, UINT64
from looptir.ir.expr import Call

Integer = Symbolic | int


def philox(key: Integer, upper: Integer, lower: Integer, word: Integer) -> Symbolic:
    """One of the four uint32 of Philox4x32-10, for a 64-bit key and two halves of a counter."""
    values = (to_integer(value, "an argument of T.philox") for value in (key, upper, lower, word))
    return Symbolic(Call(make.PHILOX, tuple(make.cast(UINT64, x) for x in values), UINT32))


def random_bits(seed: Integer, position: Integer, stream: Integer = 0) -> Symbolic:
    """The uint32 at `position` of a stream. Four neighbours share one counter."""
    place = Symbolic(make.cast(UINT64, to_integer(position, "a position")))
    return philox(seed, stream, place >> 2, place & 3)


def random_uniform(seed: Integer, position: Integer, stream: Integer = 0) -> Symbolic:
    """A float32 in [0, 1), from the upper 24 of those bits."""
    return (random_bits(seed, position, stream) >> 8).astype(FLOAT32) * 2.0**-24


def random_normal(seed: Integer, position: Integer, stream: Integer = 0) -> Symbolic:
    """A standard normal float32, by Box-Muller. It takes the bits at `2 * position` and after."""
    first = Symbolic(make.cast(UINT64, to_integer(position, "a position"))) * 2
    radius = Function("sqrt")(-2 * Function("log")(1 - random_uniform(seed, first, stream)))
    return radius * Function("cos")(2 * math.pi * random_uniform(seed, first + 1, stream))
