"""Cutting a tensorized copy into the boxes that TMA can move."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from looptir.intrin.tile import Mismatch, Tile, to_exprs
from looptir.intrin.tma.boxes import MAX_BOX, MAX_STEP, Boxes, substituted
from looptir.intrin.tma.copy import USE_CP_ASYNC, Tma
from looptir.intrin.tma.im2col import find_walk
from looptir.intrin.tma.view import View
from looptir.ir.addressing import MemoryMap
from looptir.ir.arith import Domain, Ranges, Sum, atom_variables, is_multiple, simplify
from looptir.ir.arith.convert import map_atoms
from looptir.ir.arith.normal import Atom, Opaque
from looptir.ir.expr import Buffer, Const, Expr, Load, Var
from looptir.ir.layout import Swizzle
from looptir.ir.lowered.kernel import MAX_MAP_EXTENT
from looptir.ir.stmt import Store
from looptir.ir.visit import rewrite_expr


def cut_into_boxes(intrinsic: Tma, tile: Tile) -> Boxes:
    """In the way that takes the fewest: tiled, tiled over flattened dimensions, or im2col."""
    tensor, shared = intrinsic.sides(tile)
    layout = shared.buffer.layout
    if layout is not None and not (isinstance(layout, Swizzle) and layout.unit == 16):
        why = f"TMA cannot produce {layout!r}, the layout of {shared.buffer.name}"
        raise Mismatch(why, "lt.layout.swizzle(128), 64 or 32, or no layout")
    view = View.of(tensor, tile)
    tiled = partial(_tiled, max_step=MAX_STEP if intrinsic.is_load else 1)
    candidates: list[Callable[[Load, Tile], Boxes | None]] = [partial(tiled, view)]
    if (flat := view.flattened(tile)) != view:
        candidates.append(partial(tiled, flat))
    if intrinsic.is_load:
        candidates.append(partial(_im2col, view))

    found: list[Boxes] = []
    mismatches: list[Mismatch] = []
    for cut in candidates:
        try:
            boxes = cut(shared, tile)
            if boxes is not None:
                _check_box(boxes)
                found.append(boxes)
        except Mismatch as mismatch:
            mismatches.append(mismatch)
        if found and not found[-1].loops:
            break
    if not found:
        raise mismatches[
            -1
        ]  # Later candidates apply to fewer copies, so they know more of this one.
    return max(found, key=lambda boxes: boxes.box_bytes)


def alone_in_shared(intrinsic: Tma, tile: Tile) -> Tile:
    """The copy with a shared buffer of its own size, which is what lowering mostly gives it."""
    _, shared = intrinsic.sides(tile)
    moving = [
        index.partition(lambda atom: not atom_variables(atom).isdisjoint(tile.loops))[0]
        for index in tile.indices(shared)
    ]
    spans = [tile.ranges.interval(index) for index in moving]
    shape = tuple(Const(int(high - low) + 1) for low, high in spans)
    indices = [index - int(low) for index, (low, _) in zip(moving, spans, strict=True)]
    small = Load(replace(shared.buffer, shape=shape), to_exprs(indices, tile.ranges))
    if intrinsic.is_load:
        return replace(tile, store=Store(small.buffer, small.indices, tile.store.value))
    return replace(tile, store=replace(tile.store, value=small))


def _tiled(view: View, shared: Load, tile: Tile, max_step: int) -> Boxes:
    rank = len(view.dimensions)
    plain = Domain.of(tile.loops, (*view.indices, *tile.indices(shared)), (), tile.ranges)
    plain = plain.canonical()
    last = view.at(plain.values[:rank]).dimensions[-1]
    ranges = _widened(plain, last.index, last.extent, shared.buffer)
    offset = MemoryMap(shared.buffer, ranges).linear(plain.values[rank:])
    domain = Domain.of(plain.loops, (offset, *plain.values), plain.guards, ranges).in_digits()
    for var in domain.loops:
        step = max(index.terms.get(var, 1) for index in domain.values[1 : rank + 1])
        domain = _within_a_box(domain, var, MAX_BOX // (step if 1 < step <= max_step else 1))
    places = (_with_plain_entries(x, domain.ranges) for x in domain.values[1 : rank + 1])
    offset, view = domain.values[0], view.at(tuple(places))

    steps: dict[int, int] = {}  # for each axis of the box, innermost first
    box_loops: list[Var] = []
    covered = 1
    while (loop := _loop_with_step(domain, offset, covered)) is not None:
        moved = [axis for axis, index in enumerate(view.indices) if loop in index.variables]
        if len(moved) != 1 or moved[0] in steps:
            break
        slope = view.indices[moved[0]].coefficient(loop)
        if slope is None or slope.terms or not 1 <= slope.const <= (max_step if steps else 1):
            break
        steps[moved[0]] = slope.const
        box_loops.append(loop)
        covered *= domain.extent(loop).const

    if steps and domain.guards:
        raise Mismatch(
            f"the tile ends in the middle of a box, short of the edge of {view.buffer.name}",
            "a tile that fills whole swizzle spans or reaches that edge; or " + USE_CP_ASYNC,
        )
    if not steps:
        raise _not_neighbours(view.buffer, shared.buffer)
    steps |= {axis: 1 for axis in reversed(range(rank)) if axis not in steps}
    return Boxes(
        view.buffer,
        shared.buffer,
        tuple(view.dimensions[axis] for axis in steps),
        domain.values[rank + 1 :],
        tuple(loop for loop in domain.loops if loop not in box_loops),
        tuple(box_loops),
        domain.ranges,
        tuple(steps.values()),
    )


def _with_plain_entries(index: Sum, ranges: Ranges) -> Sum:
    """So that all rows of a page are seen to read one entry of its table."""

    def plain(expr: Expr) -> Expr:
        if not isinstance(expr, Load):
            return expr
        return Load(expr.buffer, tuple(simplify(x, ranges) for x in expr.indices))

    def entry(atom: Atom) -> Sum | None:
        return Sum.of(Opaque(rewrite_expr(atom.expr, plain))) if isinstance(atom, Opaque) else None

    return map_atoms(index, entry, ranges) if index.reads_memory else index


def _im2col(view: View, shared: Load, tile: Tile) -> Boxes | None:
    """A box is the channels of a run of pixels, so only the shared side decides on its loops."""
    plain = Domain.of(tile.loops, tile.indices(shared), (), tile.ranges).canonical()
    if plain.originals.keys() != set(tile.loops):
        return None
    view = view.at(substituted(view.indices, plain.originals, plain.ranges))
    last = view.dimensions[-1]
    ranges = _widened(plain, last.index, last.extent, shared.buffer)
    offset = MemoryMap(shared.buffer, ranges).linear(plain.values)
    domain = Domain.of(plain.loops, (offset, *plain.values), plain.guards, ranges).in_digits()
    for loop in domain.loops:
        domain = _within_a_box(domain, loop, MAX_BOX)

    offset = domain.values[0]
    channel = _loop_with_step(domain, offset, 1)
    pixel = channel and _loop_with_step(domain, offset, domain.extent(channel).const)
    if channel is None or pixel is None or domain.guards:
        return None
    view = view.at(substituted(view.indices, domain.originals, domain.ranges))
    walk = find_walk(view, channel, pixel, domain.ranges)
    if walk is None:
        return None
    return Boxes(
        view.buffer,
        shared.buffer,
        walk.view.dimensions[::-1],
        domain.values[1:],
        tuple(loop for loop in domain.loops if loop not in (channel, pixel)),
        (channel, pixel),
        domain.ranges,
        walk.steps,
        walk.corners,
        walk.offsets,
    )


def _loop_with_step(domain: Domain, offset: Sum, step: int) -> Var | None:
    return next((loop for loop in domain.loops if offset.coefficient(loop) == step), None)


def _within_a_box(domain: Domain, loop: Var, limit: int) -> Domain:
    extent = domain.extent(loop).const
    if extent <= limit:
        return domain
    # Whole multiples of 8 keep every box aligned.
    step = next((n for n in range(limit // 8 * 8, 0, -8) if extent % n == 0), None)
    if step is None:
        why = f"a box would be {extent} long, and TMA's limit is {limit}"
        raise Mismatch(why, "shrink the tile, or make its extent a multiple of 8")
    return domain.split(loop, Sum.of(step)) or domain


def _widened(domain: Domain, column: Sum, width: Sum, shared: Buffer) -> Ranges:
    """A tile that ends with the tensor's rows may run on to the end of the shared buffer's."""
    loop = domain.values[-1].atom
    if not isinstance(loop, Var) or loop not in domain.loops:
        return domain.ranges
    at_edge = domain.ranges.proves(column - loop + domain.extent(loop) - width)
    whole_row = MemoryMap(shared, domain.ranges).shape[-1]
    return domain.ranges.with_loops({loop: whole_row}) if at_edge else domain.ranges


def _not_neighbours(tensor: Buffer, shared: Buffer) -> Mismatch:
    return Mismatch(
        f"neighbouring elements of {shared.name} are not neighbours in {tensor.name}",
        "keep the dimensions in their order, with no padding; or " + USE_CP_ASYNC,
    )


def _check_box(boxes: Boxes) -> None:
    if boxes.dimensions[0].stride.constant not in (1, None):
        raise _not_neighbours(boxes.tensor, boxes.shared)
    if (longest := max(d.extent.constant or 0 for d in boxes.dimensions)) > MAX_MAP_EXTENT:
        raise Mismatch(
            f"a dimension of {boxes.tensor.name} has {longest} elements, and TMA's limit is 2**31",
            "give the tensor more dimensions; or " + USE_CP_ASYNC,
        )
    size, name = boxes.tensor.dtype.bytes, boxes.shared.name
    row = boxes.box[0] * size
    if boxes.swizzle and row != boxes.swizzle:
        raise Mismatch(
            f"a row of the box is {row} bytes, and the swizzle of {name} spans {boxes.swizzle}",
            "a tile whose rows are a multiple of the span, or a narrower swizzle",
        )
    if row % 16 or not is_multiple(boxes.start[0] * size, 16):
        raise Mismatch(
            f"TMA moves rows in aligned units of 16 bytes; these are {row} bytes long, or may "
            f"start between two units of {boxes.tensor.name}",
            "a tile whose rows start and end at multiples of 16 bytes; or " + USE_CP_ASYNC,
        )
    offset = MemoryMap(boxes.shared, boxes.ranges).linear(boxes.shared_start)
    if not is_multiple(offset * size, boxes.alignment):
        raise Mismatch(
            f"each box must start at a multiple of {boxes.alignment} bytes of {name}, and these "
            f"{boxes.box_bytes}-byte boxes do not",
            "a tile with a multiple of 8 rows, and no padding",
        )
