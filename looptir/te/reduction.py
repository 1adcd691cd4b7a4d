"""Reductions, and the axes that they run over."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from looptir.ir import make
from looptir.ir.analysis.combiner import Combiner, operands
from looptir.ir.builder.maths import Value
from looptir.ir.builder.operators import (
    Symbolic,
    counter_dtype,
    describe,
    difference,
    operate,
    to_dtype,
    to_expr,
    to_integer,
    to_operand,
    to_shape,
)
from looptir.ir.dtype import BOOL, INT32, DType
from looptir.ir.errors import ScriptError
from looptir.ir.expr import TRUE, BinaryOp, Expr, Var
from looptir.ir.visit import loads, variables


class ReduceAxis(Symbolic):
    """An index that a reduction runs over. It stands for `var + start`."""

    __slots__ = ("extent", "var")

    def __init__(self, var: Var, start: Expr, extent: Expr) -> None:
        super().__init__(make.add(var, make.cast(var.dtype, start)))
        self.var = var
        self.extent = make.cast(var.dtype, extent)


def reduce_axis(dom: Sequence[Symbolic | int], name: str = "rv") -> ReduceAxis:
    """An index that goes from `dom[0]` up to, but not including, `dom[1]`."""
    if not isinstance(dom, tuple | list) or len(dom) != 2:
        raise ScriptError(f"a reduce axis's domain is (start, stop), not {describe(dom)}")
    refuse_named_sizes(dom, "a reduce axis's bound")
    start, stop = (to_integer(bound, "a reduce axis's bound") for bound in dom)
    (extent,) = fixed_shape(difference(stop, start), "a reduce axis's extent")
    return ReduceAxis(Var(checked_name(name), counter_dtype(extent), is_count=True), start, extent)


def fixed_shape(sizes: object, role: str = "a size") -> tuple[Expr, ...]:
    refuse_named_sizes(sizes, role)
    shape = to_shape(sizes, role)
    for load in loads(*shape):
        raise ScriptError(
            f"{role} cannot be read from the tensor {load.buffer.name}; use a te.var, or the "
            "largest size with a condition, such as a reduction's where="
        )
    return shape


def refuse_named_sizes(sizes: object, role: str) -> None:
    """Scripts and other libraries write a size that varies as a string or as None."""
    for size in sizes if isinstance(sizes, tuple | list) else (sizes,):
        if size is None or isinstance(size, str):
            name = size if size and size.isidentifier() else "n"
            raise ScriptError(
                f"{role} is an integer or a variable, not {describe(size)}; if it varies, make "
                f'{name} = te.var("{name}") once, and use that wherever it is meant'
            )


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise ScriptError(f"a name is a string, not {describe(name)}")
    return name


@dataclass(frozen=True, slots=True)
class Reduction:
    """`values` folded over `axes` wherever `condition` holds, starting from `starts`."""

    combine: Combiner  # of the state and a term. Nothing is known of its laws.
    values: tuple[Expr, ...]
    axes: tuple[ReduceAxis, ...]
    condition: Expr
    starts: tuple[Expr, ...]
    needs_terms: bool = False  # a call that leaves an axis empty is refused
    captured: tuple[Expr, ...] = ()  # what else `combine` mentions

    def _refuse(self, *operands: object) -> NoReturn:
        raise ScriptError(
            "a reduction must be the whole result of its te.compute; do the rest in a second one"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __neg__ = astype = _refuse


Axes = ReduceAxis | Sequence[ReduceAxis]


@dataclass(frozen=True, slots=True)
class Component:
    """One result of a reduction over tuples."""

    reduction: Reduction
    place: int

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = Reduction._refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __neg__ = astype = Reduction._refuse


def _axes(axis: object) -> tuple[ReduceAxis, ...]:
    axes = _members(axis)
    if not all(isinstance(member, ReduceAxis) for member in axes):
        raise ScriptError(f"axis= takes what te.reduce_axis returns, not {describe(axis)}")
    if len(set(map(id, axes))) != len(axes):
        raise ScriptError("axis= names the same reduce axis twice")
    return axes


def _members(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _condition(where: object) -> Expr:
    return TRUE if where is None else make.as_condition(to_operand(where))


def _reduction(op: BinaryOp, value: Value, axis: object, where: object, init: object) -> Reduction:
    axes = _axes(axis)
    expr = to_expr(value)
    dtype = INT32 if expr.dtype == BOOL and op == "+" else expr.dtype
    if init is None and op == "+":
        init = 0
    elif init is None:
        init = math.inf if op == "min" else -math.inf  # An integer saturates to its extreme.
        init = init > 0 if dtype == BOOL else init
    terms, starts = (make.cast(dtype, expr),), (_start(dtype, init),)
    return Reduction(Combiner.of(op, dtype), terms, axes, _condition(where), starts)


def comm_reducer(
    fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> Callable[..., Any]:
    """A reducer like `te.sum`, of a value or of a tuple of values.

    `fcombine(x, y)` gives the new state from the old one and a term. `fidentity(*dtypes)` gives the
    first state. Terms are taken in order, and a schedule may regroup or reorder them only as far
    as it can show that this keeps the result.
    """
    if not callable(fcombine) or not callable(fidentity):
        raise ScriptError("comm_reducer takes two functions: the combiner, and then its identity")
    checked_name(name)

    def reducer(expr: Any, axis: Axes, where: Value | None = None, init: Any = None) -> Any:
        is_tuple = isinstance(expr, tuple | list)
        terms = tuple(map(to_expr, _members(expr)))
        if not terms:
            raise ScriptError(f"{name} needs at least one value to reduce")

        def each(role: str, given: object) -> tuple[Any, ...]:
            if len(found := _members(given)) != len(terms):
                raise ScriptError(
                    f"{name} reduces {len(terms)} value(s), but {role} gives {len(found)}"
                )
            return found

        sides = operands("a", terms), operands("b", terms)
        given = [tuple(map(Symbolic, side)) for side in sides]
        found = each("its combiner", fcombine(*(x if is_tuple else x[0] for x in given)))
        results = tuple(map(_result, (term.dtype for term in terms), found))
        if init is None:
            first = each("its identity", fidentity(*(str(term.dtype) for term in terms)))
        else:
            first = each("init=", init)
        starts = tuple(map(_start, (term.dtype for term in terms), first))
        zeros = {var: make.const(0, var.dtype) for side in sides for var in side}
        captured: tuple[Expr, ...] = (*loads(*results), *variables(*results).difference(zeros))
        if any(variables(x) & zeros.keys() for x in captured):
            raise ScriptError(f"the combiner of {name} may not index a tensor by its operands")
        combine = Combiner(results, ())
        whole = Reduction(combine, terms, _axes(axis), _condition(where), starts, False, captured)
        return tuple(Component(whole, n) for n in range(len(terms))) if is_tuple else whole

    return reducer


def _result(dtype: DType, value: object) -> Expr:
    operand = to_operand(value)
    if not dtype.is_float and make.as_expr(operand).dtype.is_float:
        raise ScriptError(
            f"the combiner gives a float for a term of {dtype}; cast that term to a float dtype"
        )
    return to_dtype(dtype, value)


def _start(dtype: DType, init: object) -> Expr:
    value = to_operand(init)
    if isinstance(value, int | float):
        is_lost = dtype.is_integer and abs(value) != math.inf and dtype.convert(value) != value
    else:
        is_lost = value.dtype.is_float and not dtype.is_float
    if is_lost:
        raise ScriptError(
            f"init= is {describe(init)}, which a reduction of {dtype} cannot hold; "
            "cast the terms to a dtype that does"
        )
    return to_dtype(dtype, init)


def sum(
    expr: Value, axis: Axes, where: Value | None = None, init: Value | None = None
) -> Reduction:
    """The sum over `axis`, in the dtype of `expr`, of the terms for which `where` holds."""
    return _reduction("+", expr, axis, where, init)


def max(
    expr: Value, axis: Axes | Value, where: Value | None = None, init: Value | None = None
) -> Any:
    """The greatest value over `axis`. With a value in place of an axis, the greater of the two."""
    return _extreme("max", expr, axis, where, init)


def min(
    expr: Value, axis: Axes | Value, where: Value | None = None, init: Value | None = None
) -> Any:
    """The least value over `axis`. With a value in place of an axis, the lesser of the two."""
    return _extreme("min", expr, axis, where, init)


def _extreme(op: BinaryOp, value: Value, axis: object, where: object, init: object) -> object:
    if isinstance(axis, ReduceAxis | tuple | list) or where is not None or init is not None:
        return _reduction(op, value, axis, where, init)
    return operate(op, value, axis)
