"""The expressions that TVM's printer spells in ways of its own, in terms of looptir's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from looptir.ir import make, visit
from looptir.ir.builder.maths import Value
from looptir.ir.builder.operators import (
    Symbolic,
    describe,
    element_dtype,
    lane,
    lanes_of,
    operate,
    to_dtype,
    to_expr,
    to_integer,
)
from looptir.ir.errors import ScriptError
from looptir.ir.expr import Expr, Var


def Div(a: Value, b: Value) -> Symbolic:
    """`/` on floats. On integers it truncates, as in C."""
    is_float = any(to_expr(value).dtype.is_float for value in (a, b))
    return operate("/" if is_float else "truncdiv", a, b)


def IntImm(dtype: object, value: float) -> Symbolic:
    """A literal."""
    number = make.const(value, element_dtype(dtype)) if isinstance(value, int | float) else value
    return Symbolic(to_dtype(element_dtype(dtype), number))


def Let(*args: Any, where: Mapping[Any, Value] | None = None) -> Symbolic:
    """`Let(x, value, body)` or `Let(body, where={x: value})`: `body` with `value` for `x`."""
    if len(args) == 3 and where is None:
        pairs, body = [args[:2]], args[2]
    elif len(args) in (1, 2) and isinstance(where := args[1] if args[1:] else where, dict):
        pairs, body = list(where.items()), args[0]
    else:
        raise ScriptError("Let takes a body and where={variable: value}, or those three in turn")
    result = to_expr(body)
    for key, value in reversed(pairs):
        if not isinstance(var := to_expr(key), Var):
            raise ScriptError(f"Let binds a variable such as T.float32(), not {describe(key)}")
        result = visit.substitute_expr(result, {var: to_dtype(var.dtype, value)})
    return Symbolic(result)


def Ramp(base: Value, stride: Value, lanes: int) -> Symbolic:
    """The vector `base, base + stride, ...`."""
    return operate("+", base, operate("*", Symbolic(lane(lanes)), stride))


def Broadcast(value: Value, lanes: int) -> Symbolic:
    """A vector with `value` in every lane."""
    lane(lanes)
    return value if isinstance(value, Symbolic) else Symbolic(to_expr(value))


def Shuffle(vectors: Sequence[Value], indices: Sequence[int]) -> Symbolic:
    """The lanes at `indices`, of the vectors laid end to end."""
    members: list[Expr] = []
    for vector in map(to_expr, vectors):
        count = lanes_of(vector)
        steps = [{lane(count): make.const(n)} for n in range(count)] if count > 1 else [{}]
        members += (visit.substitute_expr(vector, step) for step in steps)
    places = [make.constant_of(to_integer(index, "a lane")) for index in indices]
    if not places or any(place is None or not 0 <= place < len(members) for place in places):
        raise ScriptError(f"Shuffle takes constant indices of the {len(members)} lanes")
    chosen = [members[place or 0] for place in places]
    return Symbolic(looked_up(chosen, lane(len(chosen))) if chosen[1:] else chosen[0])


def looked_up(values: Sequence[Expr], index: Expr) -> Expr:
    """`values[index]` by halving, for an index that is in range."""

    def among(start: int, stop: int) -> Expr:
        middle = (start + stop) // 2
        if middle == start:
            return values[start]
        return make.select(make.less(index, middle), among(start, middle), among(middle, stop))

    return among(0, len(values))


def undef(dtype: object = "int32") -> Symbolic:
    """A value that does not matter, such as that of padding. It is zero."""
    return IntImm(dtype, 0)
