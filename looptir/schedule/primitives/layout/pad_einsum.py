"""`pad_einsum`: a block's axes round up to whole tiles, with copies that fill and crop."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import replace

from looptir.ir import make, scalar, visit
from looptir.ir.analysis.access import Site
from looptir.ir.analysis.block_info import BlockInfo
from looptir.ir.analysis.reducers import as_update
from looptir.ir.analysis.region import Span, span_of, whole
from looptir.ir.analysis.verdict import Unknown
from looptir.ir.arith import Sum, floordiv, normalize, simplify_condition, to_expr
from looptir.ir.arith.convert import extremum
from looptir.ir.equality import structural_equal
from looptir.ir.expr import TRUE, Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import AxisKind, Block, For, Stmt, Store, seq, statements
from looptir.schedule.analysis.bounds import checked_axes, require_bounds_kept
from looptir.schedule.analysis.dataflow import captured_variable, other_writer
from looptir.schedule.analysis.locate import (
    Located,
    Path,
    Refusal,
    check_allocatable,
    open_block,
    with_root,
)
from looptir.schedule.analysis.nest_index import Written, nests_with
from looptir.schedule.analysis.nests import nested
from looptir.schedule.analysis.tiles import TileNest, copy_block, element_axes

Growth = tuple[Expr, Expr]  # an axis's extent before and after
Copies = dict[tuple[Buffer, tuple[Growth | None, ...]], Buffer]  # by source and growth


def pad_einsum(func: PrimFunc, block: int, padding: Sequence[int]) -> PrimFunc:
    """Round each axis up to a multiple, reading zero-filled copies and cropping the result."""
    found = open_block(func, block)
    node = found.node
    if len(padding) != len(node.axes):
        why = f'"{node.name}" has {len(node.axes)} axes, and the padding is {list(padding)}'
        raise Refusal(node, why, "give each axis a positive multiple, 1 to leave it alone")
    path, loops = _plain_nest(found.path, node)
    site = Site.opened_at(func, path)
    growth: dict[Var, Growth] = {}
    for axis, multiple in zip(node.axes, padding, strict=True):
        extent = normalize(axis.extent, site.loop_ranges)
        rounded = floordiv(extent + multiple - 1, multiple, site.loop_ranges) * multiple
        if (rounded.constant or 0) > axis.var.dtype.highest:
            why = f"{axis.var.name} would count to {rounded.const}, too far for {axis.var.dtype}"
            raise Refusal(node, why, "give its extent as a T.int64")
        if rounded != extent:
            growth[axis.var] = (axis.extent, to_expr(rounded, site.loop_ranges, axis.extent.dtype))
    if not growth:
        return func
    store = _check_einsum(found.info, loops, growth)

    bounded, checked = _guarded(node, store, growth), _checked_inputs(found, growth)
    padded, fills = _with_padded_inputs(bounded, store.buffer, growth, site)
    fillings, buffers, crops = [], [], []
    for (source, dims), buffer in fills.items():
        fill = zero_filling(source, dims, buffer, site, is_clipped=source not in checked)
        filling = TileNest.of_box(site, whole(buffer, site.loop_ranges), True).around(fill)
        if same := _earlier_copy(func, path, buffer, filling):
            padded = visit.redirect(padded, buffer, same)
        else:
            fillings.append(filling)
            buffers.append(buffer)
    if visit.variables(*store.indices) & growth.keys():
        buffers.append(_padded(store.buffer, _growth_of(store.indices, growth), buffers))
        padded = visit.redirect(padded, store.buffer, buffers[-1])
        crops.append(cropping(node, store, buffers[-1], site))
    for buffer in buffers:
        check_allocatable(func, buffer.shape, node)

    assert isinstance(padded, Block)
    extents = {axis.value: growth[axis.var][1] for axis in node.axes if axis.var in growth}
    axes = tuple(replace(a, extent=extents.get(a.value, a.extent)) for a in padded.axes)
    loops = [replace(loop, extent=extents.get(loop.var, loop.extent)) for loop in loops]
    nest = nested(loops, replace(padded, axes=axes))
    return with_root(func, visit.replace_at(path, seq([*fillings, nest, *crops])), buffers)


def _earlier_copy(func: PrimFunc, path: Path, copy: Buffer, filling: Stmt) -> Buffer | None:
    """A buffer that already holds what `filling` would, so that two GEMMs share one input."""
    if nests_with(func, *map(Written, visit.buffers_read(filling))):
        return None
    for earlier in statements(func.body.body):
        if any(earlier is outer for outer in path):
            break
        for same in visit.buffers_written(earlier):
            alike = (same.shape, same.dtype) == (copy.shape, copy.dtype) and same not in func.params
            if alike and structural_equal(visit.redirect(filling, copy, same), earlier):
                return None if other_writer(func, same, earlier) else same
    return None


def _plain_nest(path: Path, block: Block) -> tuple[Path, list[For]]:
    """The path to the outermost of the block's loops, and those loops: one for each axis."""
    waiting = {axis.value: axis.extent for axis in block.axes}
    plain = len(waiting) == len(block.axes) and block.predicate == TRUE
    loops: list[For] = []
    while plain and waiting:
        path = path[:-1]
        loop = path[-1]
        plain = isinstance(loop, For) and waiting.pop(loop.var, Const(1)) == loop.extent
        loops[:0] = [loop] if isinstance(loop, For) else []
    if not plain:
        why = f'"{block.name}" is not alone in a nest with one whole loop for each axis'
        raise Refusal(block, why, "pad before splitting, fusing or moving blocks into the nest")
    return path, loops


def _check_einsum(info: BlockInfo, loops: Sequence[For], growth: Mapping[Var, Growth]) -> Store:
    block, name = info.block, f'"{info.block.name}"'
    instead = "split with a ragged factor, which adds a T.where"
    store = block.body
    stores = [store] if block.init is None else [block.init, store]
    if not isinstance(store, Store) or not all(
        isinstance(s, Store) and (s.buffer, s.indices) == (store.buffer, store.indices)
        for s in stores
    ):
        raise Refusal(block, f"{name} does more than store to one element", instead)
    if captured_variable(info, loops):
        why = f"{name} uses a loop's variable directly"
        raise Refusal(block, why, "pass it in through an axis")
    summed = growth.keys() - set(store.indices)
    for access in info.accesses:
        whole_only = growth.keys() if access.buffer is store.buffer else summed
        for index in (index for index in access.written_indices if not isinstance(index, Var)):
            if visit.variables(index) & whole_only or visit.loads(index):
                why = f"the index {index} of {access.buffer.name} is not a bare axis"
                raise Refusal(block, why, instead)
        if access.buffer is store.buffer and access.written_indices != store.indices:
            raise Refusal(block, f"{name} reads other elements of its own output", instead)
    chosen = [index for index in store.indices if not isinstance(index, Const)]
    if visit.variables(*store.indices) & growth.keys():
        if len(set(chosen)) < len(chosen) or not set(chosen) <= {a.var for a in block.axes}:
            why = f"the indices of {store.buffer.name} are not distinct axes or constants"
            raise Refusal(block, why, instead)
        if info.updated:
            why = f"{name} builds on what {store.buffer.name} held before, which a new buffer lacks"
            raise Refusal(block, why, "pad before decomposing the reduction")
    for var in (var for var in growth if var not in chosen):
        update = as_update(store)
        kind = next(axis.kind for axis in block.axes if axis.var is var)
        if update is None or update.op != "+" or (block.init and kind is not AxisKind.REDUCE):
            why = f"zeros along {var.name} are neutral only in a sum, and {name} is not one"
            raise Refusal(block, why, instead)
        if not _vanishes(update.operand, var, _Value.FINITE):
            why = f"{update.operand} may not be zero where the inputs along {var.name} are"
            raise Refusal(block, why, instead)
    return store


def _checked_inputs(found: Located[Block], growth: Mapping[Var, Growth]) -> set[Buffer]:
    """Those that a call may find too short for a padded axis. Their fills must find so too."""
    checked, always = set(), found.info.accesses[-1].site.conditions
    for read in (access for access in found.info.accesses if not access.is_write):
        if any(read.written_indices[axis] in growth for axis in checked_axes(found.func, read)):
            checked.add(read.buffer)
            if read.site.conditions != always:
                require_bounds_kept(found.func, read, (), "relate the sizes with T.assume")
    return checked


def _guarded(block: Block, store: Store, growth: Mapping[Var, Growth]) -> Block:
    """The block without its extra terms, unless zeros cancel those for all other inputs."""
    update = as_update(store)
    inside = [
        make.less(var, extent)
        for var, (extent, _) in growth.items()
        if update and var not in store.indices and not _vanishes(update.operand, var, _Value.ANY)
    ]
    if update is None or not inside:
        return block
    term = make.select(make.all_of(inside), update.operand, _zero(update.operand))
    total = make.add(Load(store.buffer, store.indices), term)
    return replace(block, body=replace(store, value=make.cast(store.buffer.dtype, total)))


def _vanishes(term: Expr, axis: Var, floats: _Value) -> bool:
    value = _in_padding(term, axis, floats)
    return isinstance(value, Const) and value.value == 0


def _zero(like: Expr | Buffer) -> Expr:
    return make.cast(like.dtype, 0)


class _Value(enum.Enum):
    FINITE = "finite"
    ANY = "anything"


def _in_padding(expr: Expr, axis: Var, floats: _Value) -> Expr | _Value:
    """The constant that `expr` is when every load along `axis` gives zero, if it is one.

    `floats` is what to take the other floats to be: zero times infinity is not zero.
    """
    if isinstance(expr, Const):
        return expr
    if isinstance(expr, Load) and axis in expr.indices:
        return _zero(expr)
    if isinstance(expr, Var) or axis not in visit.variables(expr):
        return floats if expr.dtype.is_float else _Value.FINITE
    parts = [_in_padding(part, axis, floats) for part in visit.operands(expr)]
    known = [part for part in parts if isinstance(part, Const)]
    if len(known) == len(parts):
        return Const(scalar.evaluate(visit.with_operands(expr, known), {}), expr.dtype)
    if isinstance(expr, Select) and isinstance(parts[0], Const):
        return parts[1] if parts[0].value else parts[2]
    if isinstance(expr, Select) and parts[1] == parts[2]:
        return parts[1]
    finite = _Value.ANY not in parts and all(part.value - part.value == 0 for part in known)
    if finite and isinstance(expr, Binary) and expr.op == "*" and any(not c.value for c in known):
        return _zero(expr)
    gentle = isinstance(expr, Cast | Select) or (
        isinstance(expr, Binary | Call) and expr.op in ("+", "-", "*", "min", "max", "neg", "abs")
    )
    return _Value.FINITE if not expr.dtype.is_float else floats if finite and gentle else _Value.ANY


def _growth_of(indices: Sequence[Expr], growth: Mapping[Var, Growth]) -> tuple[Growth | None, ...]:
    return tuple(growth.get(index) if isinstance(index, Var) else None for index in indices)


def _padded(buffer: Buffer, dims: Sequence[Growth | None], taken: Sequence[Buffer]) -> Buffer:
    shape = tuple(dim[1] if dim else old for dim, old in zip(dims, buffer.shape, strict=True))
    name = f"{buffer.name}_pad"
    if count := sum(other.name.startswith(name) for other in taken):
        name += f"_{count}"
    return Buffer(name, shape, buffer.dtype, buffer.scope)


def _with_padded_inputs(
    block: Block, output: Buffer, growth: Mapping[Var, Growth], site: Site
) -> tuple[Stmt, Copies]:
    """The block reading padded buffers, and those buffers."""
    copies: Copies = {}
    extents = {a.var: growth[a.var][1] if a.var in growth else a.extent for a in block.axes}
    ranges = site.loop_ranges.with_loops({v: site.normalize(n) for v, n in extents.items()})

    def room_for(index: Expr, size: Expr) -> Growth | None:
        if isinstance(index, Var) or visit.variables(index).isdisjoint(growth):
            return growth.get(index) if isinstance(index, Var) else None
        value = normalize(index, ranges)
        span = span_of(value, extents, ranges)
        known = span is not None and (span.start + span.extent).variables <= ranges.sizes
        if span is None or not known or not ranges.proves(value):
            why = f"the index {index} is not a bare axis, and may be negative or has no known bound"
            raise Refusal(block, Unknown(why), "read it in a block of its own, as reindex makes")
        needed = extremum("max", span.start + span.extent, normalize(size, ranges), ranges)
        return None if needed == normalize(size, ranges) else (size, to_expr(needed, ranges))

    def switched(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or expr.buffer is output:
            return expr
        dims = tuple(map(room_for, expr.indices, expr.buffer.shape))
        if not any(dims):
            return expr
        if (expr.buffer, dims) not in copies:
            copies[expr.buffer, dims] = _padded(expr.buffer, dims, list(copies.values()))
        return Load(copies[expr.buffer, dims], expr.indices)

    padded = visit.map_exprs(block, lambda expr: visit.rewrite_expr(expr, switched))
    assert isinstance(padded, Block)
    order = [
        each
        for buffer in visit.block_reads(block)
        for each in (*(copy for key, copy in copies.items() if key[0] is buffer), buffer)
        if each in visit.block_reads(padded)
    ]
    return replace(padded, read_order=tuple(order)), copies


def zero_filling(
    source: Buffer, dims: Sequence[Growth | None], copy: Buffer, site: Site, is_clipped: bool
) -> Block:
    axes = element_axes(copy.shape)
    indices = tuple(axis.var for axis in axes)
    inside = []
    for index, dim, size in zip(indices, dims, source.shape, strict=True):
        if dim is not None:
            inside.append(make.less(index, dim[0]))
            fits = simplify_condition(make.binary("<=", dim[0], size), site.ranges) == TRUE
            if is_clipped and not fits:
                inside.append(make.less(index, size))
    value = make.select(make.all_of(inside), Load(source, indices), _zero(source))
    return Block(copy.name, axes, Store(copy, indices, value))


def cropping(block: Block, store: Store, padded: Buffer, site: Site) -> Stmt:
    extents: dict[Expr, Sum] = {axis.var: site.normalize(axis.extent) for axis in block.axes}
    box = tuple(
        Span(Sum(), extents[index]) if index in extents else Span(site.normalize(index), Sum.of(1))
        for index in store.indices
    )
    tile = TileNest.of_box(site, box, keep_unit_loops=True)
    return tile.around(copy_block(padded.name, padded, store.buffer))
