"""`pad_ragged`: groups of rows between offsets become a dense batch of tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from looptir.ir import make, visit
from looptir.ir.analysis.access import Site
from looptir.ir.arith import to_expr
from looptir.ir.dtype import INT32, INT64
from looptir.ir.expr import Buffer, Const, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import NOTHING, Assert, Axis, AxisKind, Block, For, If, Stmt, Store, seq
from looptir.schedule.analysis import locate, nests
from looptir.schedule.analysis.locate import Located
from looptir.schedule.analysis.ragged import RaggedSum, read_ragged_sum


@dataclass(frozen=True)
class _Tables:
    group: Buffer  # of each tile
    first: Buffer  # a tile's first row; for a spare tile, the number of rows
    owner: Buffer  # the tile of each row, or -1. It shows the analyses that tiles store apart.


def pad_ragged(func: PrimFunc, uid: int, rows: int) -> tuple[PrimFunc, int]:
    """Also returns the uid of the dense block."""
    found = locate.open_block(func, uid)
    depth = next(n for n, x in enumerate(found.path[1:], 1) if isinstance(x, For | Block))
    nest = Located(func, found.path[depth], found.path[: depth + 1])
    ragged = read_ragged_sum(func, nest.node)
    name, groups = ragged.result.buffer.name, ragged.group.extent
    known = make.constant_of(ragged.rows)
    is_small = known is not None and known + rows * (make.constant_of(groups) or 0) < 1 << 30
    dtype = INT32 if is_small else INT64
    count, groups = make.cast(dtype, ragged.rows), make.cast(dtype, groups)
    # Each group wastes less than a tile, and each tile has a row.
    site = Site.of(func)  # Later steps know a loop for an axis only in this spelling.
    most = site.normalize(make.floordiv(make.add(count, make.mul(groups, rows - 1)), rows))
    tiles = to_expr(most, site.loop_ranges)
    tiles = tiles if known is None else make.binary("min", tiles, max(known, 1))
    tables = _Tables(
        Buffer(f"{name}_group", (tiles,), dtype),
        Buffer(f"{name}_first", (tiles,), dtype),
        Buffer(f"{name}_owner", (make.add(count, make.add(groups, rows)),), dtype),
    )
    tile, i = For(Var("tile", dtype), tiles, NOTHING), For(Var("i"), Const(rows), NOTHING)
    spatial = [tile, i, *ragged.columns]
    shape, at = tuple(x.extent for x in spatial), tuple(x.var for x in spatial)
    locate.check_allocatable(func, shape, found.node)

    # The clamps change nothing, but spare each access a bounds check.
    first = _clamped(Load(tables.first, (tile.var,)), count)
    first = first if dtype == INT32 else make.binary("min", first, 1 << 62)  # so rows cannot wrap
    group = _clamped(Load(tables.group, (tile.var,)), make.sub(groups, 1))
    row = make.add(first, i.var)
    is_used, exists = make.less(first, count), make.less(row, count)
    is_own = make.all_of([make.equal(Load(tables.owner, (row,)), tile.var), exists])
    values = {ragged.row: row, ragged.group.var: group}
    sizes: dict[Expr, Expr] = {ragged.row: ragged.rows, ragged.group.var: ragged.group.extent}
    total = Load(Buffer(f"{name}_sums", shape, ragged.total.dtype), at)

    def in_tile(expr: Expr) -> Expr:
        """A load that is surely in range may read another group's row, which keeps it a box."""
        if expr == ragged.total:
            return total
        if isinstance(expr, Var):
            return make.cast(expr.dtype, values.get(expr, expr))
        used = visit.variables(expr) & values.keys()
        if not used or not isinstance(expr, Load):
            return visit.with_operands(expr, list(map(in_tile, visit.operands(expr))))
        is_box = expr.buffer is not ragged.result.buffer and all(
            sizes.get(index) == size or not (visit.variables(index) & used or visit.loads(index))
            for index, size in zip(expr.indices, expr.buffer.shape, strict=True)
        )
        if is_box:
            load = Load(expr.buffer, tuple(visit.substitute_expr(x, values) for x in expr.indices))
            return make.or_zero(exists, load) if ragged.row in used else load
        casts = {var: make.cast(var.dtype, value) for var, value in values.items()}
        load = visit.substitute_expr(expr, casts)  # type: ignore[assignment]
        return make.or_zero(is_own if ragged.row in used else is_used, load)

    update = Store(total.buffer, at, make.add(total, in_tile(ragged.term)))
    init = Store(total.buffer, at, in_tile(ragged.init))
    dense = _nest(f"{name}_sums", spatial, ragged.depth, update, init)
    made, result = [_tables(ragged, rows, tables), dense], total
    if ragged.result.value != ragged.total:
        result = Load(Buffer(f"{name}_tiles", shape, ragged.result.buffer.dtype), at)
        finish = Store(result.buffer, at, in_tile(ragged.result.value))
        made.append(_nest(f"{name}_tiles", spatial, (), finish))
    indices = tuple(row if x is ragged.row else x for x in ragged.result.indices)
    store = If(make.all_of([is_used, is_own]), Store(ragged.result.buffer, indices, result))
    made.append(_nest(f"{name}_rows", spatial, (), store))
    buffers = dict.fromkeys([tables.group, tables.first, tables.owner, total.buffer, result.buffer])
    return nest.replaced_by(seq(made), buffers), locate.top_blocks(dense)[0].uid


def _clamped(value: Expr, highest: Expr) -> Expr:
    return make.binary("min", make.binary("max", value, 0), highest)


def _nest(
    name: str,
    spatial: Sequence[For],
    reduced: Sequence[For],
    body: Stmt,
    init: Stmt | None = None,
    allocs: tuple[Buffer, ...] = (),
) -> Stmt:
    loops = [*spatial, *reduced]
    headers = [For(Var(x.var.name, x.var.dtype), x.extent, NOTHING) for x in loops]
    kinds = [AxisKind.SPATIAL] * len(spatial) + [AxisKind.REDUCE] * len(reduced)
    axes = tuple(
        Axis(Var(f"v{x.var.name}", x.var.dtype), kind, x.extent, x.var)
        for x, kind in zip(headers, kinds, strict=True)
    )
    names: dict[Var, Expr] = {x.var: axis.var for x, axis in zip(loops, axes, strict=True)}
    init = init and visit.substitute(init, names)
    return nests.nested(
        headers, Block(name, axes, visit.substitute(body, names), init, allocs=allocs)
    )


def _tables(ragged: RaggedSum, rows: int, tables: _Tables) -> Stmt:
    """Iteration `x` goes through the groups, for both row `x` and tile `x`."""
    dtype = tables.first.dtype
    x, count = Var("x", dtype), make.cast(dtype, ragged.rows)
    names = ("tiles", "end", "owner", "group", "first", "ok")
    scalars = [Buffer(name, (), dtype, "local") for name in names]
    tiles, end, owner, group, first, ok = (Load(buffer, ()) for buffer in scalars)

    def assign(*pairs: tuple[Load, make.Operand]) -> Stmt:
        return seq([Store(to.buffer, to.indices, make.cast(dtype, value)) for to, value in pairs])

    def at_most(a: make.Operand, b: make.Operand) -> Expr:
        return make.binary("<=", a, b)

    # Without branches, the loads of several groups can be in flight at once.
    start, stop = (make.cast(dtype, _clamped(at, count)) for at in (ragged.start, ragged.stop))
    length = make.binary("max", make.sub(stop, start), 0)
    number = make.add(tiles, make.floordiv(make.sub(x, start), rows))
    before = make.binary("min", make.sub(x, tiles), tables.first.shape[0])
    is_empty = at_most(ragged.stop, ragged.start)
    fits = make.all_of([at_most(end, ragged.start), at_most(ragged.stop, count)])
    each = assign(
        (owner, make.select(make.all_of([at_most(start, x), make.less(x, stop)]), number, owner)),
        (group, make.select(at_most(tiles, x), make.cast(dtype, ragged.group.var), group)),
        (first, make.select(at_most(tiles, x), make.add(start, make.mul(before, rows)), first)),
        (ok, make.select(make.binary("or", is_empty, fits), ok, 0)),
        (tiles, make.add(tiles, make.ceildiv(length, rows))),
        (end, make.select(is_empty, end, stop)),
    )
    counter = ragged.group.var
    checks = visit.substitute(seq(ragged.checks), {counter: make.cast(counter.dtype, x)})
    is_right = make.equal(ok, 1)
    is_used = make.all_of([is_right, make.less(x, tiles)])
    why = f"offsets must never go backwards, nor leave the rows of {ragged.result.buffer.name}"
    body = [
        assign((tiles, 0), (end, 0), (owner, -1), (group, 0), (first, 0), (ok, 1)),
        *[If(make.less(x, ragged.group.extent), checks)] * bool(ragged.checks),
        For(counter, ragged.group.extent, each),
        assign((Load(tables.owner, (x,)), make.select(is_right, owner, -1))),
        If(
            make.less(x, tables.first.shape[0]),
            assign(
                (Load(tables.group, (x,)), group),
                (Load(tables.first, (x,)), make.select(is_used, first, count)),
            ),
        ),
        If(make.equal(x, ragged.group.extent), Assert(is_right, why)),
    ]
    loop = For(x, tables.owner.shape[0], NOTHING)
    return _nest(f"{ragged.result.buffer.name}_tables", [loop], (), seq(body), None, tuple(scalars))
