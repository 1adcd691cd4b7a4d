"""fp8 matrices with a float32 scale for each block: making them, and multiplying them."""

from __future__ import annotations

from typing import Any

from looptir import te
from looptir.ir.builder.maths import Operator
from looptir.ir.builder.operators import describe, element_dtype
from looptir.ir.dtype import FLOAT32
from looptir.ir.errors import ScriptError
from looptir.ops import sizes
from looptir.ops.tensor import Index, Tensor, as_tensor, cast, define, reduced

_RUN = 128
_LEAST_SCALE = 2.0**-126  # A block of zeros must not divide by zero.


def quantize_blocks(
    x: te.Tensor, block: tuple[int, int] = (1, _RUN), dtype: Any = "float8_e4m3fn"
) -> tuple[Tensor, Tensor]:
    """Codes and scales whose product is about `x`. A block's largest code is the dtype's."""
    op = "quantize_blocks"
    x, narrow = as_tensor(op, x), element_dtype(dtype)
    if x.ndim != 2 or not x.dtype.is_float or not narrow.is_fp8:
        raise ScriptError(f"{op} makes fp8 of a float matrix, not {narrow} of {x.dtype} {x.shape}")
    is_pair = isinstance(block, tuple | list) and len(block) == 2
    if not is_pair or not all(type(side) is int and side > 0 for side in block):
        raise ScriptError(f"{op}: block is two positive integers, not {describe(block)}")
    within = [te.reduce_axis((0, n), f"r{d}") if n > 1 else 0 for d, n in enumerate(block)]

    def magnitude(index: Index) -> Any:
        at: list[Any] = []
        for number, side, step, size in zip(index, block, within, x.shape, strict=True):
            is_whole = side == 1 or (sizes.known(size) or 1) % side == 0
            place = number * side + step
            at.append(place if is_whole else Operator("min")(place, size - 1))
        axes = [axis for axis in within if not isinstance(axis, int)]
        return reduced(te.max, abs(x[at].astype(FLOAT32)), axes)

    largest = define("largest", _blocks(x, block), magnitude)
    scales = define(
        "scales",
        largest.shape,
        lambda at: Operator("max")(largest[at] / narrow.highest, _LEAST_SCALE),
    )

    def code(at: Index) -> Any:
        scale = scales[at[0] // block[0], at[1] // block[1]]
        return (x[at].astype(FLOAT32) / scale).astype(narrow)

    return define("codes", x.shape, code), scales


def block_scaled_dense(
    x: te.Tensor,
    x_scales: te.Tensor,
    weight: te.Tensor,
    weight_scales: te.Tensor,
    *,
    out_dtype: Any = None,
) -> Tensor:
    """`x @ weight.T`, for fp8 codes in blocks of 1×128 and of 128×128. It sums in float32."""
    op = "block_scaled_dense"
    x, sx, w, sw = (as_tensor(op, each) for each in (x, x_scales, weight, weight_scales))
    if x.ndim != 2 or w.ndim != 2 or not sizes.same(x.shape[1], w.shape[1]):
        raise ScriptError(
            f"{op}: x is (rows, inputs) and the weight (outputs, inputs), "
            f"but they are {x.shape} and {w.shape}"
        )
    for codes, scales, block in ((x, sx, (1, _RUN)), (w, sw, (_RUN, _RUN))):
        shape = _blocks(codes, block)
        fits = scales.ndim == 2 and all(map(sizes.same, scales.shape, shape))
        if not codes.dtype.is_fp8 or scales.dtype != FLOAT32 or not fits:
            raise ScriptError(
                f"{op}: {codes.name} must be fp8 with float32 scales of {shape}, as "
                f"quantize_blocks(..., {block}) gives, not {codes.dtype} with {scales.dtype} "
                f"of {scales.shape}"
            )
    k = te.reduce_axis((0, x.shape[1]), "k")

    def formula(at: Index) -> Any:
        i, j = at
        left = x[i, k].astype(FLOAT32) * sx[i, k // _RUN]
        return te.sum(left * (w[j, k].astype(FLOAT32) * sw[j // _RUN, k // _RUN]), k)

    total = define(op, (x.shape[0], w.shape[0]), formula, ["i", "j"])
    return cast(total, FLOAT32 if out_dtype is None else element_dtype(out_dtype))


def _blocks(x: Tensor, block: tuple[int, int]) -> tuple[Any, ...]:
    shape: tuple[Any, ...] = x.shape
    return tuple(
        n if side == 1 else (n + side - 1) // side for n, side in zip(shape, block, strict=True)
    )
