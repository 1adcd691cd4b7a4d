"""Redoing int32 arithmetic in 64 bits, so that arithmetic on symbolic sizes is exact.

Arithmetic on sizes alone is always exact. With what counts up to them, it is exact in shapes,
extents, axis values, indices, comparisons and conversions. Elsewhere it wraps, as any value.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from looptir.ir import make
from looptir.ir.arith.convert import normalize
from looptir.ir.arith.normal import Opaque
from looptir.ir.arith.ranges import Ranges
from looptir.ir.dtype import INT32, INT64
from looptir.ir.expr import COMPARISONS, Binary, Cast, Const, Expr, Load, Select, Var
from looptir.ir.stmt import Assert, Block, For, If, Let, Stmt, Store
from looptir.ir.visit import (
    loads,
    map_children,
    operands,
    own_exprs,
    rewrite_expr,
    substitute,
    variables,
    with_operands,
    with_own_exprs,
)

_MAY_WRAP = ("+", "-", "*", "<<")
_NEVER_WRAP = ("//", "%", "truncdiv", "truncmod", "min", "max", *COMPARISONS)


def widened(expr: Expr, stays: Callable[[Expr], bool] = lambda _: False) -> Expr:
    """`expr` with its sums and products in int64, except those for which `stays` holds."""
    is_bitwise = isinstance(expr, Binary) and expr.op in ("&", "|", "^")
    if isinstance(expr, Load) or (is_bitwise and expr.dtype == INT32 and stays(expr)):
        return expr
    parts = [widened(operand, stays) for operand in operands(expr)]
    if isinstance(expr, Binary) and expr.op in _MAY_WRAP and expr.dtype == INT32:
        dtype = INT32 if stays(expr) else INT64
        parts = [make.cast(dtype, part) for part in parts]
    elif not isinstance(expr, Binary | Cast | Select):
        parts = [make.cast(old.dtype, new) for old, new in zip(operands(expr), parts, strict=True)]
    return with_operands(expr, parts)


def _keeps(expr: Expr) -> bool:
    """Whether it passes a wider operand's value on."""
    return isinstance(expr, Cast | Select) or (isinstance(expr, Binary) and expr.op in _NEVER_WRAP)


def substitute_wide(expr: Expr, values: Mapping[Var, Expr], in_indices: bool = True) -> Expr:
    """Replace int32 variables by int64 values, which are cut down only where arithmetic wraps."""

    def loose(node: Expr) -> Expr:
        if isinstance(node, Var):
            return values.get(node, node)
        if isinstance(node, Load) and not in_indices:
            return node
        return with_operands(node, [(loose if _keeps(node) else cut)(x) for x in operands(node)])

    def cut(node: Expr) -> Expr:
        return make.cast(node.dtype, loose(node))

    return expr if variables(expr).isdisjoint(values) else cut(expr)


ANY_SIZE = int(INT32.highest)


def exact(expr: Expr, ranges: Ranges, limit: int = ANY_SIZE) -> Expr:
    """`expr`, in 64 bits wherever 32-bit sizes up to `limit` could make it wrap."""

    def stays(part: Expr) -> bool:
        value = normalize(part, ranges)
        low, high = ranges.with_size_limit(limit).interval(value)
        return value.atom == Opaque(part) or (INT32.lowest <= low and high <= INT32.highest)

    return widened(expr, stays)


def _inside(stmt: Stmt, ranges: Ranges) -> Ranges:
    counters = stmt.axes if isinstance(stmt, Block) else (stmt,) if isinstance(stmt, For) else ()
    extents = {each.var: normalize(each.extent, ranges) for each in counters}
    return ranges.with_loops(extents) if extents else ranges


def _is_arithmetic(expr: Expr) -> bool:
    """Whether it has no load, call or bitwise logic."""
    if isinstance(expr, Binary) and expr.op in (*_MAY_WRAP, *_NEVER_WRAP):
        return _is_arithmetic(expr.b) and _is_arithmetic(expr.a)
    return isinstance(expr, Const | Var)


def _with_exact_values(stmt: Stmt, ranges: Ranges, limit: int) -> Stmt:
    """Makes the value of a store or a binding, or a condition, exact in its sizes."""

    def is_counted(node: Expr) -> bool:
        return _is_arithmetic(node) and variables(node) <= {*ranges.sizes, *ranges.extents}

    def loose(node: Expr, converted: bool) -> Expr:
        if isinstance(node, Load | Var | Const):
            return node
        of_sizes = not loads(node) and variables(node) <= ranges.sizes
        if node.dtype == INT32 and (of_sizes or (converted and is_counted(node))):
            return exact(node, ranges, limit)
        if isinstance(node, Cast):
            converted = node.dtype.is_float or node.dtype.bits == 64
        if _keeps(node):
            return with_operands(node, [loose(part, converted) for part in operands(node)])
        return with_operands(node, list(map(cut, operands(node))))

    def cut(node: Expr) -> Expr:
        return make.cast(node.dtype, loose(node, False))

    # A name would hold only 32 bits of such a value.
    while isinstance(stmt, Let) and stmt.var.dtype == INT32 and _is_arithmetic(stmt.value):
        if exact(stmt.value, ranges, limit) is stmt.value:
            break
        stmt = substitute(stmt.body, {stmt.var: stmt.value})
    if not isinstance(stmt, Store | Let | If | Assert):
        return stmt
    *indices, value = own_exprs(stmt)
    return with_own_exprs(stmt, [*indices, cut(value)])


def with_exact_indices(stmt: Stmt, ranges: Ranges) -> Stmt:
    """For the interpreter, whose variables hold any integer."""

    def in_value(expr: Expr) -> Expr:
        if isinstance(expr, Load):
            return replace(expr, indices=tuple(exact(index, ranges) for index in expr.indices))
        compares = isinstance(expr, Binary) and expr.op in COMPARISONS and expr.a.dtype.is_integer
        return exact(expr, ranges) if compares and not loads(expr) else expr

    stmt = _with_exact_values(stmt, ranges, ANY_SIZE)
    exprs = [rewrite_expr(expr, in_value) for expr in own_exprs(stmt)]
    counted = len(exprs) if isinstance(stmt, For | Block) else 0
    counted = len(stmt.indices) if isinstance(stmt, Store) else counted
    exprs[:counted] = (exact(expr, ranges) for expr in exprs[:counted])
    inside = _inside(stmt, ranges)
    return map_children(with_own_exprs(stmt, exprs), lambda c: with_exact_indices(c, inside))


def with_exact_axes(stmt: Stmt, ranges: Ranges, limit: int, wide: Mapping[Var, Expr]) -> Stmt:
    """Where an axis is used as a value, its exact one. `wide` has those of the axes around."""
    stmt = _with_exact_values(stmt, ranges, limit)
    if wide and not isinstance(stmt, For | Block):
        kept = len(stmt.indices) if isinstance(stmt, Store) else 0
        values = (substitute_wide(expr, wide, in_indices=False) for expr in own_exprs(stmt)[kept:])
        stmt = with_own_exprs(stmt, [*own_exprs(stmt)[:kept], *values])
    for axis in stmt.axes if isinstance(stmt, Block) else ():
        value = exact(axis.value, ranges, limit)
        if axis.var.dtype == INT32 and value is not axis.value:
            wide = {**wide, axis.var: value}
    inside = _inside(stmt, ranges)
    return map_children(stmt, lambda child: with_exact_axes(child, inside, limit, wide))
