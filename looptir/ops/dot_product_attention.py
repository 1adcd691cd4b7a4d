"""Scaled dot-product attention and its gradients, as a textbook writes them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

from looptir import te
from looptir.ir.builder.operators import Symbolic, element_dtype
from looptir.ir.dtype import BFLOAT16, BOOL, INT32, DType
from looptir.ir.errors import ScriptError
from looptir.ops import sizes
from looptir.ops.sizes import Shape, Size, known
from looptir.ops.tensor import (
    Index,
    Tensor,
    as_tensor,
    checked_flag,
    checked_number,
    define,
    element,
    wide,
)

Scale = float | Symbolic | None
Window = int | Sequence[int | None] | None
_ROW, _SCORE = ("b", "h", "i"), ("b", "h", "i", "j")


class _Attention:
    """Checked arguments, and what the forward and backward passes share."""

    def __init__(
        self,
        op: str,
        tensors: Sequence[te.Tensor],
        causal: bool,
        scale: Scale,
        mask: te.Tensor | None,
        window: Window,
        out_dtype: Any,
    ) -> None:
        self.op = op
        self.q, self.k, self.v = q, k, v = [as_tensor(op, tensor) for tensor in tensors]
        _check_operands(op, q, k, v)
        self.rows, self.keys = q.shape[:3], k.shape[2]
        self.pairs = (*self.rows, self.keys)
        self.working = wide(q.dtype)
        self.factor = BFLOAT16 if q.dtype.is_fp8 else q.dtype  # of the weights in a GEMM
        self.result = self.factor if out_dtype is None else element_dtype(out_dtype)
        if not self.result.is_float:
            raise ScriptError(f"{op}: out_dtype must be a float type, not {self.result}")
        self.scale = checked_scale(op, scale, q.shape[3], self.working)
        self.mask = None if mask is None else _checked_mask(op, mask, self.pairs, self.working)
        self.left, self.right = _checked_window(op, window)
        if checked_flag(op, "causal", causal):
            self.right = 0

    def may_have_empty_rows(self) -> bool:
        queries, keys = known(self.rows[2]), known(self.keys)
        if self.mask is not None:
            return True
        if sizes.same(self.rows[2], self.keys):  # Each query sees the key at its own position.
            return False
        if not keys:
            return True
        return self.left is not None and (queries is None or queries - self.left > keys)

    def group(self, shared: Tensor) -> Any:
        """How many query heads share each head of k or v."""
        heads = self.rows[1], shared.shape[1]
        return 1 if sizes.same(*heads) else sizes.quotient(heads[:1], heads[1:])

    def product(self, a: Any, b: Any) -> Any:
        return a.astype(self.working) * b.astype(self.working)

    def across_size(self, name: str, by_query: Tensor, by_key: Tensor) -> Tensor:
        """`by_query @ by_key.T` in each head."""
        d, group = te.reduce_axis((0, by_key.shape[3]), "d"), self.group(by_key)

        def formula(index: Index) -> Any:
            b, h, i, j = index
            return te.sum(self.product(by_query[b, h, i, d], by_key[b, h // group, j, d]), d)

        return define(name, self.pairs, formula, _SCORE)

    def across_keys(self, name: str, weights: Tensor, by_key: Tensor) -> Tensor:
        """`weights @ by_key` in each head."""
        j, group = te.reduce_axis((0, self.keys), "j"), self.group(by_key)

        def formula(index: Index) -> Any:
            b, h, i, d = index
            return te.sum(self.product(weights[b, h, i, j], by_key[b, h // group, j, d]), j)

        return define(name, (*self.rows, by_key.shape[3]), formula, (*_ROW, "d"))

    def across_queries(self, name: str, weights: Tensor, by_query: Tensor, like: Tensor) -> Tensor:
        """`weights.T @ by_query`, summed over the query heads that share a head of `like`."""
        group = self.group(like)
        members = [] if known(group) == 1 else [te.reduce_axis((0, group), "g")]
        i = te.reduce_axis((0, self.rows[2]), "i")

        def formula(index: Index) -> Any:
            b, h, j, d = index
            h = h * group + members[0] if members else h
            return te.sum(self.product(weights[b, h, i, j], by_query[b, h, i, d]), [*members, i])

        return define(name, like.shape, formula, ("b", "h", "j", "d"))

    def rounded(self, name: str, x: Tensor, dtype: DType) -> Tensor:
        if x.dtype == dtype:
            return x
        return define(name, x.shape, lambda index: x[index].astype(dtype), _SCORE)

    def score(self, products: Tensor, index: Index) -> Any:
        value = products[index] * self.scale
        if self.mask is None or self.mask.dtype == BOOL:
            return value
        return value + element(self.mask, index).astype(self.working)

    def where_seen(self, index: Index, value: Any, otherwise: float) -> Any:
        *_, i, j = index
        # Distances are subtracted, since adding a great one might wrap.
        seen = [] if self.right is None else [j - self.right <= i]
        seen += [] if self.left is None else [i - self.left <= j]
        if self.mask is not None and self.mask.dtype == BOOL:
            seen.append(element(self.mask, index))
        return te.if_then_else(te.all(*seen), value, otherwise) if seen else value


@overload
def attention(
    q: te.Tensor, k: te.Tensor, v: te.Tensor, *, return_lse: Literal[False] = False, **options: Any
) -> Tensor: ...
@overload
def attention(
    q: te.Tensor, k: te.Tensor, v: te.Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
def attention(  # type: ignore[misc]
    q: te.Tensor,
    k: te.Tensor,
    v: te.Tensor,
    *,
    causal: bool = False,
    scale: Scale = None,
    mask: te.Tensor | None = None,
    window: Window = None,
    return_lse: bool = False,
    out_dtype: Any = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """PyTorch's `scaled_dot_product_attention`, on [batch, heads, length, size].

    Query `i` sees key `j` if `j <= i` under `causal`, if `i - left <= j <= i + right` under
    `window=(left, right)`, and where a bool `mask` is true. A float `mask` is added to the scores.
    A query that sees no key gives zeros. `return_lse` adds each query's log-sum-exp.
    """
    a = _Attention("attention", (q, k, v), causal, scale, mask, window, out_dtype)
    products = a.across_size("attention_qk", a.q, a.k)
    scores = define(
        "attention_scores",
        a.pairs,
        lambda index: a.where_seen(index, a.score(products, index), -math.inf),
        _SCORE,
    )
    j = te.reduce_axis((0, a.keys), "j")
    peak = define("attention_max", a.rows, lambda row: te.max(scores[*row, j], j), _ROW)
    powers = define("attention_exp", a.pairs, lambda i: te.exp(scores[i] - peak[i[:3]]), _SCORE)
    total = define("attention_sum", a.rows, lambda row: te.sum(powers[*row, j], j), _ROW)
    sums = a.across_keys("attention_pv", a.rounded("attention_weights", powers, a.factor), a.v)

    def if_any_key(row: Index, value: Any, otherwise: float) -> Any:
        # Only the results are guarded, so an empty row costs nothing for each key.
        if not a.may_have_empty_rows():
            return value
        return te.if_then_else(peak[row] == -math.inf, otherwise, value)

    def divided(index: Index) -> Any:
        return if_any_key(index[:3], sums[index] / total[index[:3]], 0).astype(a.result)

    def log_sum_exp(row: Index) -> Any:
        return if_any_key(row, peak[row] + te.log(total[row]), -math.inf)

    out = define("attention", sums.shape, divided, (*_ROW, "d"))
    if checked_flag(a.op, "return_lse", return_lse):
        return out, define("attention_lse", a.rows, log_sum_exp, _ROW)
    return out


def attention_backward(
    q: te.Tensor,
    k: te.Tensor,
    v: te.Tensor,
    out: te.Tensor,
    lse: te.Tensor,
    grad_out: te.Tensor,
    *,
    causal: bool = False,
    scale: Scale = None,
    mask: te.Tensor | None = None,
    window: Window = None,
    out_dtype: Any = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, from the two results of `attention` with the same options."""
    a = _Attention("attention_backward", (q, k, v), causal, scale, mask, window, out_dtype)
    shape = (*a.rows, a.v.shape[3])
    out, grad_out = _saved(a, "out", out, shape), _saved(a, "grad_out", grad_out, shape)
    lse = _saved(a, "lse", lse, a.rows)
    if lse.dtype != a.working:
        raise ScriptError(f"{a.op}: lse must be {a.working}, as attention gave it, not {lse.dtype}")

    d = te.reduce_axis((0, shape[3]), "d")
    delta = define(
        "attention_delta",
        a.rows,
        lambda row: te.sum(a.product(grad_out[*row, d], out[*row, d]), d),
        _ROW,
    )
    products = a.across_size("attention_qk", a.q, a.k)
    p = _probabilities(a, products, lse)
    dp = a.across_size("attention_dp", grad_out, a.v)
    ds = define(
        "attention_ds", a.pairs, lambda i: (p[i] * (dp[i] - delta[i[:3]])).astype(a.factor), _SCORE
    )
    weights = a.rounded("attention_weights", p, a.factor)

    def scaled(name: str, sums: Tensor) -> Tensor:
        return define(name, sums.shape, lambda index: (sums[index] * a.scale).astype(a.result))

    return (
        scaled("attention_dq", a.across_keys("attention_dq_sum", ds, a.k)),
        scaled("attention_dk", a.across_queries("attention_dk_sum", ds, a.q, a.k)),
        a.rounded(
            "attention_dv", a.across_queries("attention_dv_sum", weights, grad_out, a.v), a.result
        ),
    )


def _probabilities(a: _Attention, products: Tensor, lse: Tensor) -> Tensor:
    def power(index: Index, offset: Tensor, of: Tensor = products) -> Any:
        return te.exp(a.score(of, index) - offset[index[:3]])

    if a.mask is None or a.mask.dtype == BOOL:
        return define("attention_p", a.pairs, lambda i: a.where_seen(i, power(i, lse), 0), _SCORE)

    # No select hides an empty row's -inf - -inf. And a huge bias on a whole row, as padding has,
    # rounds the row's sum out of lse, so that sum is taken again.
    j = te.reduce_axis((0, a.keys), "j")
    own = a.across_size("attention_total_qk", a.q, a.k)  # float16 weights cannot wait for the sum.
    offset = define(
        "attention_offset", a.rows, lambda r: te.if_then_else(lse[r] == -math.inf, 0, lse[r]), _ROW
    )
    total = define(
        "attention_total",
        a.rows,
        lambda row: te.sum(a.where_seen((*row, j), power((*row, j), offset, own), 0), j),
        _ROW,
    )
    share = define(
        "attention_share", a.rows, lambda r: te.if_then_else(total[r] == 0, 0, 1 / total[r]), _ROW
    )
    return define(
        "attention_p",
        a.pairs,
        lambda i: a.where_seen(i, power(i, offset) * share[i[:3]], 0),
        _SCORE,
    )


def _saved(a: _Attention, role: str, tensor: te.Tensor, shape: Shape) -> Tensor:
    tensor = as_tensor(a.op, tensor)
    if tensor.ndim != len(shape) or not all(map(sizes.same, tensor.shape, shape)):
        raise ScriptError(f"{a.op}: {role} must have shape {shape}, not {tensor.shape}")
    if not tensor.dtype.is_float:
        raise ScriptError(f"{a.op}: {role} must hold floats, not {tensor.dtype}")
    return tensor


def _check_operands(op: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    named = {"q": q, "k": k, "v": v}
    for role, tensor in named.items():
        if tensor.ndim != 4:
            raise ScriptError(
                f"{op}: {role} must be [batch, heads, length, size], but has shape "
                f"{tensor.shape}; x[None] adds an axis, and ops.reshape splits one"
            )
    if not q.dtype.is_float or not q.dtype == k.dtype == v.dtype:
        raise ScriptError(
            f"{op}: q, k and v must have one float dtype, but are {q.dtype}, {k.dtype} and "
            f"{v.dtype}; convert with ops.cast"
        )
    shapes = f"as [batch, heads, length, size], q is {q.shape}, k {k.shape} and v {v.shape}"
    equal = ("qk", 0, "batch"), ("qv", 0, "batch"), ("qk", 3, "head size"), ("kv", 2, "length")
    for roles, axis, what in equal:
        first, second = (named[role].shape[axis] for role in roles)
        if not sizes.same(first, second):
            raise ScriptError(
                f"{op}: {' and '.join(roles)} must have the same {what}, but {first} is not "
                f"{second}; {shapes}"
            )
    for role in "kv":
        heads, shared = q.shape[1], named[role].shape[1]
        if not sizes.same(heads, shared) and sizes.quotient([heads], [shared]) is None:
            raise ScriptError(
                f"{op}: the {shared} heads of {role} must divide the {heads} of q; {shapes}"
            )


def checked_scale(op: str, scale: object, size: Size, dtype: DType) -> Any:
    if scale is None:
        if (fixed := known(size)) is None:
            return te.rsqrt(te.const(te.max(size, 1), dtype))
        return 1 / math.sqrt(fixed or 1)
    if isinstance(scale, Symbolic):
        return scale.astype(dtype)
    return checked_number(op, "scale", scale)


def _checked_mask(op: str, mask: te.Tensor, shape: Shape, working: DType) -> Tensor:
    mask = as_tensor(op, mask, "a tensor as its mask")
    if mask.dtype != BOOL and not mask.dtype.is_float:
        raise ScriptError(
            f"{op}: the mask must be bool, to keep where it is true, or a float, to be added, "
            f"not {mask.dtype}; for ones and zeros, pass mask != 0"
        )
    if mask.dtype.bits > working.bits:
        raise ScriptError(
            f"{op}: the scores are {working}, which cannot hold a {mask.dtype} mask; "
            "convert it with ops.cast"
        )
    pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > 4 or not all(known(size) == 1 or sizes.same(size, to) for size, to in pairs):
        raise ScriptError(
            f"{op}: the mask has shape {mask.shape}, which does not broadcast to [batch, heads, "
            f"queries, keys], {shape}; for one of [batch, keys], pass mask[:, None, None]"
        )
    return mask


def _checked_window(op: str, window: object) -> tuple[int | None, int | None]:
    """How far a query sees to its left and to its right. None is no limit."""
    sides = window if isinstance(window, tuple | list) else (window, window)
    given = sizes.integers(op, "window", [side for side in sides if side is not None])
    if len(sides) != 2 or min(given, default=0) < 0:
        raise ScriptError(
            f"{op}: window is a distance from 0 up, or a (left, right) pair of them with None "
            f"for no limit, not {window}"
        )
    left, right = (None if side is None or side >= INT32.highest else int(side) for side in sides)
    return left, right
