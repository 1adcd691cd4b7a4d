"""Evaluating indices and conditions at many points at once, where the algebra cannot decide."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from looptir.ir.expr import Binary, Call, Cast, Const, Expr, Select, Var

Points = np.ndarray[Any, np.dtype[Any]]


class NotEnumerable(Exception):
    """The expression depends on memory, on floats or on a variable without a value."""


_OPERATORS: dict[str, Callable[[Points, Points], Points]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "//": np.floor_divide,
    "%": np.mod,
    "truncdiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "truncmod": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "<<": np.left_shift,
    ">>": np.right_shift,
    "&": np.bitwise_and,
    "|": np.bitwise_or,
    "^": np.bitwise_xor,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
}
_FUNCTIONS: dict[str, Callable[[Points], Points]] = {
    "neg": np.negative,
    "not": np.logical_not,
    "abs": np.abs,
    "~": np.invert,
}


def evaluate_at(expr: Expr, values: Mapping[Var, Points | int]) -> Points:
    """The value at every point; the arrays in `values` broadcast against each other."""
    with np.errstate(all="ignore"):
        return _evaluate(expr, values)


def _evaluate(expr: Expr, values: Mapping[Var, Points | int]) -> Points:
    if expr.dtype.is_float:
        raise NotEnumerable
    result: Any
    match expr:
        case Const(value):
            result = value
        case Var() if expr in values:
            result = values[expr]
        case Cast(_, operand):
            result = _evaluate(operand, values)
        case Binary(op, a, b):
            result = _OPERATORS[op](_evaluate(a, values), _evaluate(b, values))
        case Select(condition, a, b):
            result = np.where(*(_evaluate(part, values) for part in (condition, a, b)))
        case Call(op, (operand,)) if op in _FUNCTIONS:
            result = _FUNCTIONS[op](_evaluate(operand, values))
        case Call("raster_row" | "raster_col" as op, args):
            position, rows, columns, group = (_evaluate(arg, values) for arg in args)
            first = position // (group * columns) * group
            height, rest = np.minimum(group, rows - first), position % (group * columns)
            result = first + rest % height if op == "raster_row" else rest // height
        case _:
            raise NotEnumerable
    return np.asarray(result).astype(expr.dtype.to_numpy(), copy=False)
