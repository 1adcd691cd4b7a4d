"""Comparing, multiplying and broadcasting sizes, which may be symbolic."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from looptir.ir import make
from looptir.ir.arith.widths import widened
from looptir.ir.builder.operators import Symbolic, describe, difference, to_expr
from looptir.ir.dtype import INT32, INT64
from looptir.ir.errors import ScriptError
from looptir.ir.expr import Binary, Cast, Const, Expr

Size = Symbolic | int
Shape = tuple[Size, ...]
Axes = int | Sequence[int] | None


def known(size: Size) -> int | None:
    return make.constant_of(to_expr(size))


def _factors(sizes: Sequence[Size]) -> tuple[int, Counter[Expr]]:
    """The product of the sizes, as a number and the factors that are not numbers."""
    number, others = 1, Counter[Expr]()
    pending = [to_expr(size) for size in sizes]
    while pending:
        match pending.pop():
            case Const(value):
                number *= int(value)
            case Binary("*", a, b):
                pending += [a, b]
            case Cast(dtype, value) if dtype == INT64 and value.dtype == INT32:
                pending.append(value)
            case other:
                others[other] += 1
    return number, others if number else Counter()


def same_product(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return _factors(first) == _factors(second)


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal in every call."""
    return same_product([a], [b]) or make.constant_of(difference(to_expr(a), to_expr(b))) == 0


def quotient(dividend: Sequence[Size], divisor: Sequence[Size]) -> Size | None:
    """One product over another, or None if that is not whole in every call."""
    (top, above), (bottom, below) = _factors(dividend), _factors(divisor)
    if not bottom or top % bottom or below - above:
        return None
    return product([*map(Symbolic, (above - below).elements()), top // bottom])


def product(sizes: Sequence[Size]) -> Size:
    factors: Sequence[Any] = sizes
    return math.prod(factors)


def count(sizes: Sequence[Size]) -> Size:
    """The product as a value, which has 64 bits wherever 32 might not hold it."""
    factors = [size for size in sizes if known(size) != 1]
    if all(isinstance(size, int) for size in factors):
        return product(factors)
    return Symbolic(widened(to_expr(product(factors))))


def broadcast(op: str, *shapes: Shape) -> Shape:
    """NumPy's rule. A symbolic size is never taken to be 1."""
    result: list[Size] = []
    for back in range(1, max(map(len, shapes)) + 1):
        sizes = [shape[-back] for shape in shapes if len(shape) >= back]
        stretched = [size for size in sizes if known(size) != 1] or [1]
        for size in stretched:
            if not same(size, stretched[0]):
                raise ScriptError(
                    f"{op}: the shapes {' and '.join(map(str, shapes))} do not broadcast, as "
                    f"{stretched[0]} is not {size}; from the right, sizes must be equal or 1"
                )
        result.insert(0, stretched[0])
    return tuple(result)


def integers(op: str, role: str, value: object) -> tuple[int, ...]:
    """One integer or a sequence of them."""
    members = value if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(n, int | np.integer) and not isinstance(n, bool) for n in members):
        raise ScriptError(f"{op}: {role} must be given as integers, not {describe(value)}")
    return tuple(map(int, members))


def checked_axis(op: str, axis: object, ndim: int) -> int:
    """One axis, counted from zero."""
    if axis is None or isinstance(axis, tuple | list):
        raise ScriptError(f"{op}: the axis is one integer, not {describe(axis)}")
    return checked_axes(op, axis, ndim)[0]


def checked_axes(op: str, axis: object, ndim: int) -> tuple[int, ...]:
    """Axes counted from zero, in the order given. None means all."""
    if axis is None:
        return tuple(range(ndim))
    given = integers(op, "an axis", axis)
    for number in given:
        if not -ndim <= number < ndim:
            raise ScriptError(f"{op}: there is no axis {number} in {ndim} dimension(s)")
    axes = tuple(number % ndim for number in given)
    if len(set(axes)) < len(axes):
        raise ScriptError(f"{op}: {given} names an axis twice")
    return axes
