"""Running totals."""

from __future__ import annotations

from typing import Any

from looptir import te
from looptir.ir.builder.operators import element_dtype
from looptir.ir.dtype import BOOL, INT64, UINT64
from looptir.ir.errors import ScriptError
from looptir.ir.stmt import Stmt, seq
from looptir.ops import sizes
from looptir.ops.tensor import Tensor, as_tensor, wide
from looptir.te.nest import block, store, written_by


def cumsum(x: te.Tensor, axis: int = -1, dtype: Any = None) -> Tensor:
    """The sum of each element and those before it along `axis`.

    Narrow floats are added in float32, and each sum is rounded once. Integers give int64. With
    `dtype`, the elements are converted to that first, and the result has it.
    """
    x = as_tensor("cumsum", x)
    axis = sizes.checked_axis("cumsum", axis, x.ndim)
    kept = x.dtype if x.dtype.is_float or x.dtype == UINT64 else INT64
    result = kept if dtype is None else element_dtype(dtype)
    if result == BOOL:
        raise ScriptError("cumsum: bool cannot hold a sum; leave dtype out, or give a number's")
    sums = te.placeholder(x.shape, result, "cumsum")
    total = te.placeholder(x.shape[:axis] + x.shape[axis + 1 :], wide(result), "cumsum_total")

    def step(*index: Any) -> tuple[Stmt, Stmt]:
        so_far = total[index[:axis] + index[axis + 1 :]]
        term = x[index].astype(result).astype(total.dtype)
        return store(so_far, 0), seq([store(so_far, so_far + term), store(sums[index], so_far)])

    extents = {"k" if n == axis else f"i{n}": size for n, size in enumerate(x.shape)}
    return Tensor(written_by("cumsum", [sums, total], block("", extents, step, ["k"]))[0].buffer)
