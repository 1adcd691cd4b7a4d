"""Reductions along axes, and the normalisations that are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from looptir import te
from looptir.ir.builder.operators import describe, to_expr
from looptir.ir.dtype import INT32, INT64, UINT32, UINT64, DType
from looptir.ir.errors import ScriptError
from looptir.ops import sizes
from looptir.ops.keys import Keys
from looptir.ops.sizes import Axes, known
from looptir.ops.tensor import (
    Index,
    Tensor,
    as_tensor,
    cast,
    checked_flag,
    checked_number,
    define,
    element,
    elementwise,
    float_dtypes,
    reduced,
    wide,
)


class _Rows:
    """A tensor seen as rows, each of which runs along the reduced axes."""

    def __init__(self, op: str, x: te.Tensor, axis: Axes) -> None:
        self.op, self.x = op, as_tensor(op, x)
        self.axes = sorted(sizes.checked_axes(op, axis, x.ndim))
        self.working, self.result = float_dtypes(x.dtype)
        self.length = sizes.count([x.shape[axis] for axis in self.axes])

    def row(self, index: Index) -> list[Any]:
        """The row that an element is in."""
        return [position for axis, position in enumerate(index) if axis not in self.axes]

    def value(self, index: Index) -> Any:
        return self.x[index].astype(self.working)

    def averaged(self, total: Any) -> Any:
        return total / te.const(self.length, self.working)  # type: ignore[arg-type]

    def fold(
        self,
        name: str,
        reducer: Callable[..., Any],
        term: Callable[[Index], Any],
        keepdims: bool = False,
    ) -> Tensor:
        """`term` of each element's index, reduced along each row."""
        keepdims = checked_flag(self.op, "keepdims", keepdims)
        shape = self.x.shape
        names = ["k"] if len(self.axes) == 1 else [f"k{axis}" for axis in self.axes]
        along = {n: te.reduce_axis((0, shape[n]), k) for n, k in zip(self.axes, names, strict=True)}
        kept = [axis for axis in range(len(shape)) if keepdims or axis not in along]

        def formula(index: Index) -> Any:
            at = {**dict(zip(kept, index, strict=True)), **along}
            value = term([at[axis] for axis in range(len(shape))])
            return reduced(reducer, value, list(along.values()))

        return define(name, tuple(1 if axis in along else shape[axis] for axis in kept), formula)

    def exponentials(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's maximum, `exp(x - maximum)`, and each row's sum of those."""
        peak = self.fold(f"{self.op}_max", te.max, self.value)
        powers = define(
            f"{self.op}_exp", self.x.shape, lambda i: te.exp(self.value(i) - peak[self.row(i)])
        )
        return peak, powers, self.fold(f"{self.op}_sum", te.sum, lambda index: powers[index])

    def deviations(self) -> Callable[[Index], Any]:
        """`x - mean`. Squaring that, and not x, keeps the digits of a variance far from zero."""
        total = self.fold(f"{self.op}_sum", te.sum, self.value)
        centre = elementwise(f"{self.op}_mean", self.averaged, total)
        return lambda index: self.value(index) - centre[self.row(index)]

    def per_row(
        self, formula: Callable[[Index], Any], keepdims: bool, dtype: DType | None = None
    ) -> Tensor:
        """The result, from a formula of the row."""
        keep = checked_flag(self.op, "keepdims", keepdims)
        ones = [1 if axis in self.axes else size for axis, size in enumerate(self.x.shape)]

        def rounded(index: Index) -> Any:
            return formula(self.row(index) if keep else index).astype(dtype or self.result)

        return define(self.op, tuple(ones if keep else self.row(ones)), rounded)

    def scaled(
        self, formula: Callable[[Index], Any], weight: te.Tensor | None, bias: te.Tensor | None
    ) -> Tensor:
        """`formula * weight + bias`, where those two have the shape of a row."""
        shape = tuple(self.x.shape[axis] for axis in self.axes)
        for role, given in (("weight", weight), ("bias", bias)):
            found = shape if given is None else as_tensor(self.op, given).shape
            if len(found) != len(shape) or not all(map(sizes.same, found, shape)):
                raise ScriptError(f"{self.op}: the {role} must have shape {shape}, not {found}")

        def whole(index: Index) -> Any:
            value, place = formula(index), [index[axis] for axis in self.axes]
            value = value if weight is None else value * element(weight, place)
            value = value if bias is None else value + element(bias, place)
            return value.astype(self.result)

        return define(self.op, self.x.shape, whole)


def sum(x: te.Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Narrow floats are added in float32 and rounded once. Integers give int64."""
    rows = _Rows("sum", x, axis)
    dtype = wide(x.dtype) if x.dtype.is_float or x.dtype == UINT64 else INT64
    total = rows.fold("sum", te.sum, lambda index: x[index].astype(dtype), keepdims)
    return cast(total, x.dtype) if x.dtype.is_float else total


def mean(x: te.Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The average. Integers give float32."""
    rows = _Rows("mean", x, axis)
    total = rows.fold("mean_sum", te.sum, rows.value, keepdims)
    return elementwise("mean", lambda value: rows.averaged(value).astype(rows.result), total)


def max(x: te.Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The greatest element, or NaN if there is one."""
    return _extreme(_Rows("max", x, axis), te.max, keepdims)


def min(x: te.Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The least element, or NaN if there is one."""
    return _extreme(_Rows("min", x, axis), te.min, keepdims)


def _extreme(rows: _Rows, reducer: Callable[..., Any], keepdims: bool) -> Tensor:
    if known(rows.length) == 0:
        raise ScriptError(f"{rows.op}: {rows.x.name}, of {rows.x.shape}, has no element to choose")
    return rows.fold(rows.op, _needing_terms(reducer), lambda index: rows.x[index], keepdims)


def _needing_terms(reducer: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: replace(reducer(*args), needs_terms=True)


def argmax(x: te.Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The int64 index of the first greatest element, or of the first NaN if there is one.

    With no axis, it counts through the flattened tensor.
    """
    return _position("argmax", x, axis, keepdims)


def argmin(x: te.Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The int64 index of the first least element, or of the first NaN if there is one.

    With no axis, it counts through the flattened tensor.
    """
    return _position("argmin", x, axis, keepdims)


def _position(op: str, x: te.Tensor, axis: int | None, keepdims: bool) -> Tensor:
    x, keep = as_tensor(op, x), checked_flag(op, "keepdims", keepdims)
    rows = _Rows(op, x, axis if axis is None else sizes.checked_axis(op, axis, x.ndim))
    if known(rows.length) == 0:
        raise ScriptError(f"{op}: {x.name}, of {x.shape}, has no element to choose")
    if not rows.axes:
        return define(op, (), lambda _: te.const(0, INT64))
    keys, lengths = Keys(x.dtype), [x.shape[n] for n in rows.axes]

    def key(index: Index) -> Any:
        return keys.of(x[index], negated=op == "argmin")

    def position(index: Index) -> Any:
        flat: Any = te.const(0, INT64)
        for number in rows.axes:
            flat = flat * x.shape[number] + index[number]
        return flat

    is_short = (known(rows.length) or 1 << 32) < 1 << 32 or (
        len(lengths) == 1 and to_expr(lengths[0]).dtype == INT32
    )
    if keys.bits <= 32 and is_short:  # One plain maximum, of a key with the position below it.

        def packed(index: Index) -> Any:
            return key(index).astype(UINT64) << 32 | (~position(index).astype(UINT32)).astype(
                UINT64
            )

        best = rows.fold(f"{op}_best", _needing_terms(te.max), packed, keep)
        return elementwise(op, lambda word: (~word.astype(UINT32)).astype(INT64), best)

    def first_best(a: Any, b: Any) -> list[Any]:
        takes = (b[0] > a[0]) | ((b[0] == a[0]) & (b[1] < a[1]))
        return [te.if_then_else(takes, new, old) for old, new in zip(a, b, strict=True)]

    reducer = te.comm_reducer(first_best, lambda *_: (0, math.inf), op)
    along = {n: te.reduce_axis((0, x.shape[n]), f"k{n}") for n in rows.axes}

    def search(*row: Any) -> Any:
        rest = iter(row)
        index = [along[n] if n in along else next(rest) for n in range(x.ndim)]
        found = reducer((key(index), position(index)), list(along.values()))
        whole = replace(found[0].reduction, needs_terms=True)
        return [replace(component, reduction=whole) for component in found]

    _, index = te.compute(tuple(rows.row(x.shape)), search, op)
    return rows.per_row(lambda row: index[row], keep, INT64) if keep else as_tensor(op, index)


def softmax(x: te.Tensor, axis: int | Sequence[int] = -1) -> Tensor:
    """`exp(x)` over its sum along `axis`. The maximum is taken off first, so nothing overflows."""
    rows = _Rows("softmax", x, axis)
    _, powers, total = rows.exponentials()
    return rows.scaled(lambda index: powers[index] / total[rows.row(index)], None, None)


def log_softmax(x: te.Tensor, axis: int | Sequence[int] = -1) -> Tensor:
    """`log(softmax(x))`, which stays finite where the softmax would round to zero."""
    rows = _Rows("log_softmax", x, axis)
    peak, _, total = rows.exponentials()
    logs = elementwise("log_softmax_log", te.log, total)
    return rows.scaled(lambda i: rows.value(i) - peak[rows.row(i)] - logs[rows.row(i)], None, None)


def logsumexp(x: te.Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow. It is -inf over no elements."""
    rows = _Rows("logsumexp", x, axis)
    peak, _, total = rows.exponentials()

    def formula(row: Index) -> Any:
        is_infinite = te.abs(peak[row]) == math.inf  # Then the sum holds exp(inf - inf).
        return te.if_then_else(is_infinite, peak[row], peak[row] + te.log(total[row]))

    return rows.per_row(formula, keepdims)


def cross_entropy(
    logits: te.Tensor, labels: te.Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """PyTorch's `cross_entropy` for integer labels. The classes are axis 1, or the only axis.

    A label out of range, other than `ignore_index`, fails the call's bounds check.
    """
    op = "cross_entropy"
    logits, labels = as_tensor(op, logits), as_tensor(op, labels)
    if not logits.ndim or not logits.dtype.is_float or not labels.dtype.is_integer:
        raise ScriptError(
            f"{op} takes float logits with an axis of classes, and integer labels, not {logits} "
            f"and {labels}; for probabilities, sum their products with ops.log_softmax"
        )
    axis = int(logits.ndim > 1)
    rows = _Rows(op, logits, axis)
    shape = tuple(rows.row(logits.shape))
    if labels.ndim != len(shape) or not all(map(sizes.same, labels.shape, shape)):
        raise ScriptError(
            f"{op}: the classes are axis {axis} of the logits, {logits.shape}, so the labels must "
            f"have shape {shape}, not {labels.shape}"
        )
    if not isinstance(reduction, str) or reduction not in ("mean", "sum", "none"):
        raise ScriptError(f'{op}: reduction is "mean", "sum" or "none", not {describe(reduction)}')
    (ignored,) = sizes.integers(op, "ignore_index", [ignore_index])
    peak, _, total = rows.exponentials()

    def loss(row: Index) -> Any:
        chosen = rows.value([*row[:axis], labels[row], *row[axis:]])
        return te.if_then_else(labels[row] == ignored, 0, peak[row] - chosen + te.log(total[row]))

    if reduction == "none":
        return rows.per_row(loss, False)
    losses = _Rows(op, define(f"{op}_loss", shape, loss), None)
    summed = losses.fold(f"{op}_total", te.sum, losses.value)
    if reduction == "sum":
        return cast(summed, rows.result)
    count = losses.fold(f"{op}_count", te.sum, lambda row: (labels[row] != ignored).astype(INT64))
    return elementwise(op, lambda a, n: (a / n.astype(a.dtype)).astype(rows.result), summed, count)


def var(
    x: te.Tensor, axis: Axes = None, keepdims: bool = False, *, correction: float = 1
) -> Tensor:
    """The variance, which as in PyTorch divides by the count less `correction`."""
    rows = _Rows("var", x, axis)
    correction = checked_number("var", "correction", correction)
    gap = rows.deviations()
    squares = rows.fold("var_squares", te.sum, lambda index: gap(index) * gap(index))
    freedom = te.max(te.const(rows.length, rows.working) - correction, 0)  # type: ignore[arg-type]
    return rows.per_row(lambda row: squares[row] / freedom, keepdims)


def layer_norm(
    x: te.Tensor,
    weight: te.Tensor | None = None,
    bias: te.Tensor | None = None,
    *,
    axis: int | Sequence[int] = -1,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, along `axis`."""
    rows = _Rows("layer_norm", x, axis)
    return _normalised(rows, rows.deviations(), eps, weight, bias)


def rms_norm(
    x: te.Tensor,
    weight: te.Tensor | None = None,
    *,
    axis: int | Sequence[int] = -1,
    eps: float = 1e-6,
) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight`, along `axis`."""
    rows = _Rows("rms_norm", x, axis)
    return _normalised(rows, rows.value, eps, weight, None)


def _normalised(
    rows: _Rows,
    term: Callable[[Index], Any],
    eps: float,
    weight: te.Tensor | None,
    bias: te.Tensor | None,
) -> Tensor:
    squares = rows.fold(f"{rows.op}_squares", te.sum, lambda index: term(index) * term(index))
    scale = elementwise(f"{rows.op}_scale", lambda s: te.rsqrt(rows.averaged(s) + eps), squares)
    return rows.scaled(lambda index: term(index) * scale[rows.row(index)], weight, bias)
