"""Folding the operations of a masked term: `max(x, -inf)`, `exp(-inf - y)`, `x + 0 * y`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from looptir.ir import make, scalar, visit
from looptir.ir.arith import Ranges, normalize
from looptir.ir.dtype import DType
from looptir.ir.expr import FALSE, Binary, Call, Cast, Const, Expr, Load, Select


class Value(NamedTuple):
    expr: Expr | None  # None if nothing is known
    # It took `x - x` or `0 * x` for 0, so a run may give NaN instead, or the other zero.
    assumed: bool = False

    @property
    def number(self) -> float | None:
        return self.expr.value if isinstance(self.expr, Const) else None


UNKNOWN = Value(None)


def same(a: Expr | None, b: Expr | None, ranges: Ranges) -> bool:
    if a is None or b is None:
        return False
    if a == b or (a.dtype.is_integer and b.dtype.is_integer and _equal_indices(a, b, ranges)):
        return True
    if type(a) is not type(b) or a.dtype != b.dtype or _head(a) != _head(b):
        return False
    pairs = list(zip(visit.operands(a), visit.operands(b), strict=True))
    return bool(pairs) and all(same(x, y, ranges) for x, y in pairs)


def _equal_indices(a: Expr, b: Expr, ranges: Ranges) -> bool:
    return normalize(a, ranges) == normalize(b, ranges)


def _head(expr: Expr) -> object:
    if isinstance(expr, Binary | Call):
        return expr.op, visit.operands(expr)[0].dtype
    return expr.buffer if isinstance(expr, Load) else None


def either(values: Sequence[Value], ranges: Ranges) -> Value:
    """What is known of a value that is one of these."""
    if not values or not all(same(values[0].expr, other.expr, ranges) for other in values):
        return UNKNOWN
    return Value(values[0].expr, any(value.assumed for value in values))


def folded(expr: Expr, parts: Sequence[Value], ranges: Ranges) -> Value:
    """The operation of `expr` on these operands."""
    if isinstance(expr, Binary) and (short := _identity(expr, *parts, ranges=ranges)):
        return short
    if isinstance(expr, Select) and (agreed := either(parts[1:], ranges)) != UNKNOWN:
        return agreed
    if isinstance(expr, Call) and expr.op == "fma":
        product = _identity(Binary("*", *expr.args[:2]), *parts[:2], ranges=ranges)
        if product is None and all(part.number is not None for part in parts[:2]):
            exact = any(abs(part.number or 0) == math.inf for part in parts[:2])
            product = folded(Binary("*", *expr.args[:2]), parts[:2], ranges) if exact else None
        if product is not None:
            return folded(Binary("+", *expr.args[1:]), [product, parts[2]], ranges)
    known = [part.expr for part in parts if part.expr is not None]
    assumed = any(part.assumed for part in parts)
    if len(known) < len(parts) or (assumed and _can_tell(expr, parts)):
        return UNKNOWN
    match new := visit.with_operands(expr, known):
        case Cast(dtype, Cast(wide, inner)) if inner.dtype == dtype and _holds(wide, dtype):
            new = inner
        case Binary() | Call() | Cast() if all(isinstance(part, Const) for part in known):
            new = make.cast(new.dtype, scalar.evaluate(new, {}))
    return Value(new, assumed)


def _holds(wide: DType, narrow: DType) -> bool:
    return wide.kind == narrow.kind and wide.bits > narrow.bits and wide.bits >= 32


def _can_tell(expr: Expr, parts: Sequence[Value]) -> bool:
    """Whether it could make an ordinary difference of an operand's NaN, or of its zero's sign."""
    if isinstance(expr, Binary) and expr.op == "/":
        return parts[1].assumed and not parts[1].number
    if isinstance(expr, Call) and expr.op in ("pow", "rsqrt", "reinterpret", "floordiv"):
        return True
    return not expr.dtype.is_float or expr.dtype.bits < 8


def _identity(expr: Binary, a: Value, b: Value, *, ranges: Ranges) -> Value | None:
    op, dtype = expr.op, expr.a.dtype
    if a.number is not None and b.number is not None:
        return None
    assumed = a.assumed or b.assumed
    zero = Value(make.cast(dtype, 0), dtype.is_float)
    lowest, highest = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
    if op in ("-", "min", "max", "<", ">") and same(a.expr, b.expr, ranges):
        return {"-": zero, "<": Value(FALSE), ">": Value(FALSE)}.get(op, Value(a.expr, assumed))
    if op in ("<", ">"):
        small, large = (a, b) if op == "<" else (b, a)
        return Value(FALSE) if small.number == highest or large.number == lowest else None
    if op == "/":
        return zero if a.number == 0 else Value(a.expr, assumed) if b.number == 1 else None
    if op == "-" and isinstance(b.expr, Const):
        op, b = "+", Value(make.negate(b.expr), b.assumed)
    for fixed, other in ((a, b), (b, a)):
        if (number := fixed.number) is None:
            continue
        if op in ("+", "-") and abs(number) == math.inf:
            return Value(fixed.expr, True)
        if (op, number) in (("*", 0), ("&", 0), ("and", False)):
            return zero
        if op == "or" and number:
            return fixed
        neutral = {"+": 0, "|": 0, "^": 0, "or": 0, "*": 1, "and": 1, "max": lowest, "min": highest}
        if number == neutral.get(op):
            return Value(other.expr, assumed or (op == "+" and dtype.is_float))
    return None
