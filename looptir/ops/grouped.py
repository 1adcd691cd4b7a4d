"""The GEMM of a mixture of experts: each group of rows has its own weights."""

from __future__ import annotations

from typing import Any

from looptir import te
from looptir.ir.builder.maths import Operator
from looptir.ir.builder.operators import Symbolic, to_expr
from looptir.ir.dtype import INT64
from looptir.ir.errors import ScriptError
from looptir.ir.stmt import Assert, If, Stmt, seq
from looptir.ops import sizes
from looptir.ops.contraction import contraction_dtypes
from looptir.ops.tensor import Tensor, as_tensor
from looptir.te import nest

_PARTS = 64  # that share the rows after the last group, which are mostly none


def grouped_matmul(x: te.Tensor, w: te.Tensor, ends: te.Tensor, *, out_dtype: Any = None) -> Tensor:
    """`x[ends[g - 1]:ends[g]] @ w[g]` for each group, as `torch._grouped_mm` has it.

    `x` is `[rows, k]` and `w` is `[groups, k, n]`. Rows after the last end are zero.
    """
    op = "grouped_matmul"
    x, w, ends = (as_tensor(op, each) for each in (x, w, ends))
    if x.ndim != 2 or w.ndim != 3 or not sizes.same(x.shape[1], w.shape[1]):
        raise ScriptError(
            f"{op}: x is (rows, k) and w (groups, k, n), but they are {x.shape} and {w.shape}"
        )
    rows: Any = x.shape[0]
    groups, depth, columns = w.shape
    if not sizes.known(groups):
        raise ScriptError(f"{op}: w must have a fixed number of groups, above 0, not {groups}")
    if not ends.dtype.is_integer or ends.ndim != 1 or not sizes.same(ends.shape[0], groups):
        raise ScriptError(
            f"{op}: ends must hold an integer for each of the {groups} groups, "
            f"not {ends.dtype} of {ends.shape}"
        )
    wide, result = contraction_dtypes([x, w], out_dtype)
    out, total = te.placeholder((rows, columns), result, op), te.placeholder((), wide, "total")

    def element(g: Symbolic, row: Symbolic, j: Symbolic) -> Stmt:
        def add(k: Symbolic) -> Stmt:
            return nest.store(
                total[()], total[()] + x[row, k].astype(wide) * w[g, k, j].astype(wide)
            )

        finish = nest.store(out[row, j], total[()].astype(result))
        return seq([nest.store(total[()], 0), nest.loops({"k": depth}, add), finish])

    def group(g: Symbolic) -> Stmt:
        stop = ends[g].astype(INT64)
        start = te.if_then_else(g > 0, ends[g - 1].astype(INT64), 0)
        rule = f"{op}: ends run from 0 to at most the number of rows, and never go backwards"
        is_right = to_expr(te.all(start >= 0, start <= stop, stop <= rows))
        body = nest.loops({"i": stop - start, "j": columns}, lambda i, j: element(g, start + i, j))
        return seq([Assert(is_right, rule), If(is_right, body)])

    def clear(part: Symbolic) -> Stmt:
        first = Operator("min")(Operator("max")(ends[groups - 1].astype(INT64), 0), rows) + part
        extents = {"i": (rows - first + _PARTS - 1) // _PARTS, "j": columns}
        return nest.loops(extents, lambda i, j: nest.store(out[first + i * _PARTS, j], 0))

    products = nest.block("", {"g": groups}, group, allocs=[total.buffer])
    body = seq([nest.block("_rest", {"part": _PARTS}, clear), products])
    return Tensor(nest.written_by(op, [out], body)[0].buffer)
