"""The functions that `T` and `te` offer. Most accept, and ignore, a redundant `dtype=`."""

from __future__ import annotations

import functools
from typing import Any

from looptir.ir import make, visit
from looptir.ir.builder.operators import (
    Symbolic,
    calculate,
    choose,
    element_dtype,
    operate,
    to_dtype,
    to_expr,
    to_operand,
    without_lanes,
)
from looptir.ir.dtype import INT32, INT64
from looptir.ir.errors import ScriptError
from looptir.ir.expr import BinaryOp, Const, Expr

Value = Symbolic | float


def _result(result: Symbolic, *values: Value) -> Any:
    """Arithmetic on Python integers gives one, so that `T.ceildiv(n, 4)` can still adapt."""
    if isinstance(result.expr, Const) and all(type(to_operand(x)) is int for x in values):
        return result.expr.value
    return result


class Function:
    """A built-in function such as `T.exp`."""

    def __init__(self, op: str) -> None:
        self._op = op

    def __call__(self, *args: Value, dtype: str | None = None) -> Symbolic:
        return calculate(functools.partial(make.call, self._op), *args)


class Operator:
    """A binary operator as a function, such as `T.floordiv` or `T.max`."""

    def __init__(self, op: BinaryOp) -> None:
        self._op = op

    def __call__(self, a: Value, b: Value, *, dtype: str | None = None) -> Any:
        return _result(operate(self._op, a, b), a, b)


def ceildiv(a: Value, b: Value, *, dtype: str | None = None) -> Any:
    """`a / b` rounded up, for integers."""
    left, right = make.unify(to_operand(a), to_operand(b))
    if left.dtype.is_float:
        raise ScriptError("T.ceildiv needs integers; for floats, write T.ceil(a / b)")
    # Sizes take the form that the analyses know. On data, its sum could wrap.
    is_size = left.dtype in (INT32, INT64) and not visit.loads(left, right)
    if is_size and (make.constant_of(right) or 1) > 0:
        return _result(Symbolic(make.add(make.floordiv(make.sub(left, 1), right), 1)), a, b)
    inexact = make.cast(left.dtype, make.binary("!=", make.floormod(left, right), 0))
    return _result(Symbolic(make.add(make.floordiv(left, right), inexact)), a, b)


def if_then_else(condition: Value, a: Value, b: Value, *, dtype: str | None = None) -> Symbolic:
    """`a if condition else b`. Only the chosen side is evaluated."""
    return choose(functools.partial(make.select, to_operand(condition)), a, b)


def isfinite(value: Value, *, dtype: str | None = None) -> Symbolic:
    """Neither infinite nor NaN."""
    return Not(any_of(Function("isnan")(value), Function("isinf")(value)))


def signbit(value: Value) -> Symbolic:
    """Whether the sign is set, as it is for -0."""
    return operate("<", Function("copysign")(1.0, value), 0)


def fmin(a: Value, b: Value) -> Symbolic:
    """`T.min`, but a NaN loses."""
    return _of_numbers("min", a, b)


def fmax(a: Value, b: Value) -> Symbolic:
    """`T.max`, but a NaN loses."""
    return _of_numbers("max", a, b)


def _of_numbers(op: BinaryOp, a: Value, b: Value) -> Symbolic:
    isnan = Function("isnan")
    return if_then_else(isnan(a), b, if_then_else(isnan(b), a, operate(op, a, b)))


def likely(condition: Value, *, dtype: str | None = None) -> Symbolic:
    """The condition itself."""
    return Symbolic(make.as_condition(to_operand(condition)))


def Not(condition: Value) -> Symbolic:
    """`not condition`."""
    return Symbolic(make.logical_not(to_operand(condition)))


def all_of(*conditions: Value) -> Symbolic:
    """The conditions joined by `and`."""
    return Symbolic(make.all_of(map(to_expr, conditions)))


def any_of(*conditions: Value) -> Symbolic:
    """The conditions joined by `or`."""
    result: Expr = make.const(False)
    for condition in conditions:
        result = make.binary("or", result, to_operand(condition))
    return Symbolic(result)


def Cast(dtype: Any, value: Value) -> Symbolic:
    """Convert a value: floats round once, integers wrap, and fp8 saturates."""
    return Symbolic(to_dtype(element_dtype(without_lanes(dtype)[0]), value))


def cast(value: Value, dtype: Any) -> Symbolic:
    """`T.Cast`, with the value first."""
    return Cast(dtype, value)


def reinterpret(dtype: Any, value: Value) -> Symbolic:
    """The same bits as another dtype of the same width."""
    return Symbolic(make.reinterpret(element_dtype(without_lanes(dtype)[0]), to_expr(value)))


def const(value: float, dtype: Any = None) -> Symbolic:
    """A literal."""
    if dtype is None:
        return calculate(make.as_expr, value)
    if isinstance(number := to_operand(value), int | float):
        return Symbolic(make.const(number, element_dtype(dtype)))
    return Cast(dtype, value)


def min_value(dtype: Any) -> Symbolic:
    """The least finite value of a dtype."""
    return const(element_dtype(dtype).lowest, dtype)


def max_value(dtype: Any) -> Symbolic:
    """The greatest finite value of a dtype."""
    return const(element_dtype(dtype).highest, dtype)


def infinity(dtype: Any) -> Symbolic:
    """Positive infinity. A dtype that saturates gives its greatest value."""
    return const(float("inf"), dtype)
