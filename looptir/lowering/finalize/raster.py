"""Computing the coordinates of each rasterized or zigzagged tile once, under a name."""

from __future__ import annotations

from dataclasses import replace

from looptir.ir import make
from looptir.ir.arith import Ranges, Sum, is_multiple, normalize, to_expr
from looptir.ir.arith.convert import extremum
from looptir.ir.arith.widths import exact
from looptir.ir.dtype import INT32, INT64, DType
from looptir.ir.expr import Call, Expr, Var
from looptir.ir.stmt import For, If, Let, Stmt
from looptir.ir.visit import (
    children,
    exprs_in,
    map_children,
    map_exprs,
    own_exprs,
    rewrite_expr,
    variables,
    walk,
    walk_expr,
)
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.walks import ranges_inside
from looptir.lowering.widths import size_limit


def _is_coordinate(expr: Expr) -> bool:
    return isinstance(expr, Call) and expr.op in make.TILE_ORDERS


def name_raster_coordinates(kernel: KernelIR) -> KernelIR:
    counters = dict(kernel.counters)

    def visit(stmt: Stmt, ranges: Ranges) -> Stmt:
        calls = [expr for expr in exprs_in(stmt) if isinstance(expr, Call) and _is_coordinate(expr)]
        if not calls:
            return stmt
        inner = {node.var for node in walk(stmt) if isinstance(node, For | Let)}
        # A coordinate can be the position of another, and must get its name first.
        plain = (call for call in calls if sum(map(_is_coordinate, walk_expr(call))) == 1)
        ready = next((call for call in plain if variables(call).isdisjoint(inner)), None)
        if ready is None or _can_go_further_in(stmt):
            return map_children(stmt, lambda c: visit(c, ranges_inside(stmt, c, ranges)))
        args = [normalize(arg, ranges) for arg in ready.args]
        if ready.op == "zigzag":
            dtype = exact(to_expr(args[1], ranges), ranges, size_limit(kernel.limits)).dtype
            names = {"zigzag": Var("tile", dtype)}
        else:
            dtype = _width(args, kernel, ranges)
            names = {"raster_row": Var("tile_row", dtype), "raster_col": Var("tile_col", dtype)}
        for var, extent in zip(names.values(), args[1:3], strict=True):
            counters[var] = extent

        def named(expr: Expr) -> Expr:
            if not isinstance(expr, Call) or not _is_coordinate(expr):
                return expr
            same = [normalize(arg, ranges) for arg in expr.args] == args
            return make.cast(expr.dtype, names[expr.op]) if same else expr

        body = visit(map_exprs(stmt, lambda expr: rewrite_expr(expr, named)), ranges)
        limit = size_limit(kernel.limits)
        exprs = [make.cast(dtype, exact(to_expr(arg, ranges), ranges, limit)) for arg in args]
        if ready.op == "zigzag":
            return Let(names["zigzag"], _from_either_end(*exprs), body)
        even = not args[3].terms and is_multiple(args[1], args[3].const)
        return _located(exprs, even, names["raster_row"], names["raster_col"], body)

    return replace(kernel, body=visit(kernel.body, kernel.ranges), counters=counters)


def _can_go_further_in(stmt: Stmt) -> bool:
    """Into a guard, which may be what makes the position valid; but not into a loop."""
    own = any(_is_coordinate(node) for expr in own_exprs(stmt) for node in walk_expr(expr))
    users = sum(any(map(_is_coordinate, exprs_in(child))) for child in children(stmt))
    return not own and not isinstance(stmt, For) and (users == 1 or isinstance(stmt, If))


def _width(args: list[Sum], kernel: KernelIR, ranges: Ranges) -> DType:
    """A GPU divides slowly in 64 bits, so there a symbolic number of tiles must fit in 32."""
    _, rows, columns, group = args
    most = extremum("max", rows, group, ranges) * columns
    if ranges.with_size_limit(size_limit(kernel.limits)).interval(most)[1] <= INT32.highest:
        return INT32
    if kernel.limits is None or not most.terms or not most.variables <= ranges.sizes:
        return INT64
    fits = make.binary("<=", to_expr(most, ranges), int(INT32.highest))
    kernel.needs.assumptions[fits] = "rasterize counts tiles in 32 bits; use larger tiles, or fuse"
    return INT32


def _from_either_end(position: Expr, count: Expr) -> Expr:
    half = make.binary(">>", position, 1)
    return make.select(make.binary("&", position, 1), half, make.sub(make.sub(count, 1), half))


def _located(args: list[Expr], even: bool, row: Var, column: Var, body: Stmt) -> Stmt:
    """Tiles go down `group` rows before they move right. The last group may be shorter."""
    position, rows, columns, group = args
    first, rest, height = (Var(name, row.dtype) for name in ("first_row", "rest", "height"))
    per_group = make.mul(group, columns)
    short = make.binary("max", make.binary("min", group, make.sub(rows, first)), 1)
    bindings = [
        (first, make.mul(make.binary("truncdiv", position, per_group), group)),
        (rest, make.binary("truncmod", position, per_group)),
        (height, group if even else short),
        (row, make.add(first, make.binary("truncmod", rest, height))),
        (column, make.binary("truncdiv", rest, height)),
    ]
    for var, value in reversed(bindings):
        body = Let(var, value, body)
    return body
