"""Operators that read or write where their data say. An index out of range fails the call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from looptir import te
from looptir.ir import make
from looptir.ir.builder.maths import Operator
from looptir.ir.builder.operators import Symbolic, describe, to_expr
from looptir.ir.dtype import BOOL, INT32, INT64
from looptir.ir.errors import ScriptError
from looptir.ir.stmt import Assert, If, Stmt, seq
from looptir.ops import sizes
from looptir.ops.movement import reshape
from looptir.ops.sizes import Shape, known
from looptir.ops.tensor import Index, Tensor, as_tensor, checked_flag, checked_number, define
from looptir.te import nest

_REDUCTIONS: dict[object, Callable[[Any, Any], Any]] = {
    None: lambda _, new: new,
    "add": operator.add,
    "max": Operator("max"),
    "min": Operator("min"),
}


def take(x: te.Tensor, indices: te.Tensor, axis: int | None = None) -> Tensor:
    """NumPy's: `indices` take the place of `axis`, and a negative one counts from the end."""
    x, indices = as_tensor("take", x), integers("take", "indices", indices)
    along = 0 if axis is None else _axis("take", axis, x)
    x = reshape(x, -1) if axis is None and x.ndim != 1 else x
    size, end = x.shape[along], along + indices.ndim

    def formula(index: Index) -> Any:
        at = indices[index[along:end]]
        if indices.dtype.kind == "int":  # One that is too low stays, for the error to show.
            wide = at.astype(make.common_dtype(at.dtype, to_expr(size).dtype))
            at = te.if_then_else((wide < 0) & (wide + size >= 0), wide + size, wide)
        return x[[*index[:along], at, *index[end:]]]

    return define("take", (*x.shape[:along], *indices.shape, *x.shape[along + 1 :]), formula)


def gather(x: te.Tensor, dim: int, index: te.Tensor) -> Tensor:
    """PyTorch's: for `dim=1`, `out[i, j] = x[i, index[i, j]]`."""
    x, index = as_tensor("gather", x), integers("gather", "index", index)
    along = _axis("gather", dim, x)
    _require_within("gather", index, x, along)
    return define("gather", index.shape, lambda at: x[_replaced(at, along, index[at])])


def scatter(
    x: te.Tensor,
    dim: int,
    index: te.Tensor,
    src: te.Tensor | float,
    *,
    reduce: str | None = None,
    inplace: bool = False,
) -> Tensor:
    """PyTorch's: for `dim=1`, `x` with `out[i, index[i, j]] = src[i, j]`.

    Of several for one element the last stays, unless `reduce` is "add", "max" or "min".
    """
    x, index = as_tensor("scatter", x), integers("scatter", "index", index)
    along = _axis("scatter", dim, x)
    _require_within("scatter", index, x, along)
    if not isinstance(reduce, str | None) or reduce not in _REDUCTIONS:
        raise ScriptError(f'scatter: reduce is None, "add", "max" or "min", not {describe(reduce)}')
    if not isinstance(src, int | float):
        src = _like("scatter", src, x)
        _require_within("scatter", index, src, None)
    combine = operator.or_ if (reduce, x.dtype) == ("add", BOOL) else _REDUCTIONS[reduce]

    def update(out: te.Tensor, at: Index) -> Stmt:
        element = out[_replaced(at, along, index[at])]
        value = src[at] if isinstance(src, te.Tensor) else te.const(src, x.dtype)
        return nest.store(element, combine(element, value))

    return _updated("scatter", x, index.shape, update, inplace)


def index_add(
    x: te.Tensor,
    dim: int,
    index: te.Tensor,
    source: te.Tensor,
    *,
    alpha: float = 1,
    inplace: bool = False,
) -> Tensor:
    """PyTorch's: for `dim=0`, `x` with `out[index[i]] += alpha * source[i]`."""
    x, index = as_tensor("index_add", x), integers("index_add", "index", index, 1)
    along, source = _axis("index_add", dim, x), _like("index_add", source, x)
    require_shape("index_add", source, _replaced(x.shape, along, index.shape[0]))
    if checked_number("index_add", "alpha", alpha) % 1 and not x.dtype.is_float:
        raise ScriptError(f"index_add: alpha must be whole for {x.dtype}, not {alpha}")
    scale = alpha if x.dtype.is_float else int(alpha)
    add = operator.or_ if x.dtype == BOOL else operator.add

    def update(out: te.Tensor, at: Index) -> Stmt:
        element = out[_replaced(at, along, index[at[along]])]
        term = source[at] if scale == 1 else (source[at] * scale).astype(x.dtype)
        return nest.store(element, add(element, term))

    return _updated("index_add", x, source.shape, update, inplace)


def paged_append(
    cache: te.Tensor,
    values: te.Tensor,
    page_table: te.Tensor,
    lengths: te.Tensor,
    offsets: te.Tensor | None = None,
) -> Tensor:
    """Write new tokens after each sequence's `lengths` old ones, in place.

    `cache` is `[pages, page_size, ...]` and `values` is `[tokens, ...]`. Token `n` of sequence `b`
    is in page `page_table[b, n // page_size]`. The sequence's new ones are
    `values[offsets[b]:offsets[b + 1]]`, or without `offsets` just `values[b]`.
    """
    op = "paged_append"
    cache, table = as_tensor(op, cache), integers(op, "page_table", page_table, 2)
    values, lengths = _like(op, values, cache), integers(op, "lengths", lengths, 1)
    if cache.ndim < 2 or not values.ndim:
        raise ScriptError(f"{op}: the cache is [pages, page_size, ...], and values [tokens, ...]")
    batch, page_size = table.shape[0], cache.shape[1]
    require_shape(op, lengths, (batch,))
    require_shape(op, values, (batch if offsets is None else values.shape[0], *cache.shape[2:]))
    if offsets is not None:
        offsets = integers(op, "offsets", offsets, 1)
        pages, rows = _places(values.shape[0], page_size, table, lengths, offsets)

    def update(out: te.Tensor, at: Index) -> Stmt:
        token, *rest = at
        if offsets is None:
            page, row = table[token, lengths[token] // page_size], lengths[token] % page_size
            return nest.store(out[[page, row, *rest]], values[at])
        written = nest.store(out[[pages[token], rows[token], *rest]], values[at])
        return If(to_expr(rows[token] >= 0), written)

    return _updated(op, cache, values.shape, update, inplace=True)


def _places(
    tokens: Any, page_size: Any, table: Tensor, lengths: Tensor, offsets: Tensor
) -> list[te.Tensor]:
    """Each token's page and row. The row is -1 for padding, and for all if offsets are wrong."""
    batch: Any = table.shape[0]
    if None not in (known(batch), known(offsets.shape[0])):
        require_shape("paged_append", offsets, (batch + 1,))
    b = te.reduce_axis((0, offsets.shape[0]), "b")
    falls = te.if_then_else(b > 0, offsets[b] < offsets[b - 1], offsets[b] != 0)
    is_wrong = te.any(falls, offsets[b] > tokens).astype(INT32)
    wrong = define("offsets_wrong", (), lambda _: te.sum(is_wrong, b))
    pages = te.placeholder((tokens,), table.dtype, "pages")
    rows = te.placeholder((tokens,), INT32, "rows")
    found = te.placeholder((), INT64, "sequence")
    sequence, steps = found[()], int(known(batch) or INT32.highest).bit_length()

    def search(token: Symbolic, step: Symbolic) -> Stmt:
        further = sequence + (te.const(1 << steps - 1, INT64) >> step)
        is_reached = te.all(further < batch, offsets[further] <= token)
        return If(to_expr(is_reached), nest.store(sequence, further))

    def place(token: Symbolic) -> Stmt:
        position = lengths[sequence].astype(INT64) + (token - offsets[sequence].astype(INT64))
        room = te.const(page_size, INT64) * table.shape[1]
        fits = te.all(lengths[sequence] >= 0, position < room)
        located = [
            nest.store(sequence, 0),
            nest.loops({"step": steps}, lambda step: search(token, step)),
            Assert(to_expr(fits), "a length is negative, or a sequence outgrows its page table"),
            nest.store(pages[token], table[sequence, position // page_size]),
            nest.store(rows[token], position % page_size),
        ]
        is_right = te.all(wrong[()] == 0, offsets.shape[0] == batch + 1)
        rule = "offsets, one more than the sequences, run from 0 to at most the number of tokens"
        check = Assert(to_expr(is_right), f"{rule}, and never go backwards")
        is_real = to_expr(token < offsets[batch])
        return seq([nest.store(rows[token], -1), check, If(is_real, seq(located))])

    body = nest.block("", {"token": tokens}, place, allocs=[found.buffer])
    return nest.written_by("pages", [pages, rows], body)


def _updated(
    op: str, x: Tensor, shape: Shape, update: Callable[[te.Tensor, Index], Stmt], inplace: object
) -> Tensor:
    """`x`, or a copy, after `update` of it at each index of `shape`."""
    out = te.placeholder(x.shape, x.dtype, op)
    body = nest.block("", _extents(shape), lambda *at: update(out, at))
    if checked_flag(op, "inplace", inplace):
        return Tensor(nest.written_by(op, [out], body, updates=x)[0].buffer)
    copy = nest.block("_copy", _extents(x.shape), lambda *at: nest.store(out[at], x[at]))
    return Tensor(nest.written_by(op, [out], seq([copy, body]))[0].buffer)


def _extents(shape: Shape) -> nest.Extents:
    return {f"i{axis}": size for axis, size in enumerate(shape)}


def _replaced(items: Sequence[Any], position: int, item: object) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def _axis(op: str, axis: object, x: Tensor) -> int:
    return sizes.checked_axes(op, [axis], x.ndim)[0]


def integers(op: str, role: str, value: object, ndim: int | None = None) -> Tensor:
    tensor = as_tensor(op, value)
    if not tensor.dtype.is_integer or ndim not in (None, tensor.ndim):
        wanted = "integers" + (f", in {ndim} dimension(s)" if ndim else "")
        raise ScriptError(f"{op}: {role} must hold {wanted}, not {tensor.dtype} of {tensor.shape}")
    return tensor


def _like(op: str, value: object, x: Tensor) -> Tensor:
    other = as_tensor(op, value)
    if other.dtype != x.dtype:
        raise ScriptError(f"{op}: {other.name} is {other.dtype}, not {x.dtype}; cast it")
    return other


def require_shape(op: str, tensor: Tensor, shape: Shape) -> None:
    if tensor.ndim != len(shape) or not all(map(sizes.same, tensor.shape, shape)):
        raise ScriptError(f"{op}: {tensor.name} must have the shape {shape}, not {tensor.shape}")


def _require_within(op: str, index: Tensor, other: Tensor, free: int | None) -> None:
    """Symbolic sizes are left to the call's bounds checks."""
    pairs = enumerate(zip(map(known, index.shape), map(known, other.shape), strict=False))
    is_larger = any(n != free and a and b is not None and a > b for n, (a, b) in pairs)
    if index.ndim != other.ndim or is_larger:
        but = "" if free is None else f" but along {free}"
        raise ScriptError(
            f"{op}: index has the shape {index.shape}, which must have the dimensions of "
            f"{other.name}, {other.shape}, and be no larger{but}"
        )
