"""Cutting a tensorized copy into the boxes that TMA can move."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from looptir.intrin.tile import Mismatch, Tile
from looptir.intrin.tma import USE_CP_ASYNC, Tma
from looptir.ir.arith import Domain, Ranges, Sum, is_multiple, substitute_sum
from looptir.ir.expr import Buffer, Var
from looptir.ir.layout import Swizzle
from looptir.ir.memory_map import MemoryMap

MAX_BOX = 256
SHARED_ALIGNMENT = 128  # bytes


@dataclass(frozen=True, slots=True)
class Boxes:
    """One box for each iteration of `loops`. `axes`, `box` and `start` go innermost first."""

    tensor: Buffer
    shared: Buffer
    axes: tuple[int, ...]
    box: tuple[int, ...]
    loops: tuple[Var, ...]
    start: tuple[Sum, ...]  # in the tensor
    shared_start: tuple[Sum, ...]
    box_loops: tuple[Var, ...]  # what runs inside a box, innermost first
    shared_indices: tuple[Sum, ...]  # over `box_loops` too
    ranges: Ranges

    @property
    def swizzle(self) -> int:
        return self.shared.layout.span if isinstance(self.shared.layout, Swizzle) else 0

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.tensor.dtype.bytes

    @property
    def total_bytes(self) -> int:
        return self.box_bytes * math.prod(self.ranges.extents[loop].const for loop in self.loops)

    @property
    def alignment(self) -> int:
        """Of each box in shared memory, in bytes."""
        return max(MemoryMap(self.shared, self.ranges).alignment, SHARED_ALIGNMENT)

    def share(self, rank: Var, count: int) -> Boxes | None:
        """The part that block `rank` of `count` fetches for all, if they can have equal parts."""
        for loop in self.loops:
            if self.ranges.extents[loop].const % count == 0:
                part = self.ranges.extents[loop].const // count
                return self._shifted(loop, Sum({rank: part}), part)
        position = len(self.box_loops) - 1
        part, rest = divmod(self.box[position], count)
        if rest or position == 0 or self.box_bytes // count % self.alignment:
            return None
        offset = Sum({rank: part})
        start, box = list(self.start), list(self.box)
        start[position] += offset
        box[position] = part
        at = {**dict.fromkeys(self.box_loops, Sum()), self.box_loops[position]: offset}
        shared_start = _at(self.shared_indices, at, self.ranges)
        return replace(self, start=tuple(start), box=tuple(box), shared_start=shared_start)

    def _shifted(self, loop: Var, offset: Sum, extent: int) -> Boxes:
        ranges = self.ranges.with_loops({loop: Sum.of(extent)})
        at = {loop: offset + loop}
        start, shared_start = _at(self.start, at, ranges), _at(self.shared_start, at, ranges)
        return replace(self, start=start, shared_start=shared_start, ranges=ranges)


def _at(values: tuple[Sum, ...], loops: Mapping[Var, Sum], ranges: Ranges) -> tuple[Sum, ...]:
    return tuple(substitute_sum(value, loops, ranges) for value in values)


def cut_into_boxes(intrinsic: Tma, tile: Tile) -> Boxes:
    tensor, shared = intrinsic.sides(tile)
    name, size, rank = tensor.buffer.name, tensor.dtype.bytes, len(tensor.indices)
    layout = shared.buffer.layout
    if layout is not None and not (isinstance(layout, Swizzle) and layout.unit == 16):
        why = f"TMA cannot produce {layout!r}, the layout of {shared.buffer.name}"
        raise Mismatch(why, "lt.layout.swizzle(128), 64 or 32, or no layout")
    domain = _in_memory_order(intrinsic, tile)
    offset, indices, shared_indices = (
        domain.values[0],
        domain.values[1:][:rank],
        domain.values[1:][rank:],
    )

    axes: list[int] = []
    box_loops: list[Var] = []
    covered = 1
    while (loop := _loop_with_step(domain, offset, covered)) is not None:
        moved = [axis for axis, index in enumerate(indices) if loop in index.variables]
        if len(moved) != 1 or moved[0] in axes or indices[moved[0]].coefficient(loop) != 1:
            break
        axes.append(moved[0])
        box_loops.append(loop)
        covered *= domain.extent(loop).const

    strides = MemoryMap(tensor.buffer, domain.ranges).strides
    if not axes or domain.guards or strides[axes[0]].constant not in (1, None):
        raise Mismatch(
            f"neighbouring elements of {shared.buffer.name} are not neighbours in {name}",
            "keep the dimensions in their order, with no padding; or " + USE_CP_ASYNC,
        )
    box = [domain.extent(loop).const for loop in box_loops]
    axes += [axis for axis in reversed(range(rank)) if axis not in axes]
    zeros = dict.fromkeys(box_loops, Sum())
    boxes = Boxes(
        tensor.buffer,
        shared.buffer,
        tuple(axes),
        tuple(box + [1] * (rank - len(box))),
        tuple(loop for loop in domain.loops if loop not in box_loops),
        _at(tuple(indices[axis] for axis in axes), zeros, domain.ranges),
        _at(shared_indices, zeros, domain.ranges),
        tuple(box_loops),
        shared_indices,
        domain.ranges,
    )
    _check_box(boxes, substitute_sum(offset, zeros, domain.ranges), size)
    return boxes


def _loop_with_step(domain: Domain, offset: Sum, step: int) -> Var | None:
    return next((loop for loop in domain.loops if offset.coefficient(loop) == step), None)


def _in_memory_order(intrinsic: Tma, tile: Tile) -> Domain:
    """The shared offset, then both accesses' indices, over loops that each fit in a box."""
    tensor, shared = intrinsic.sides(tile)
    indices = (*tile.indices(tensor), *tile.indices(shared))
    plain = Domain.of(tile.loops, indices, (), tile.ranges).canonical()
    rank = len(tensor.indices)
    ranges = _widened(plain, tensor.buffer, shared.buffer, rank)
    offset = MemoryMap(shared.buffer, ranges).linear(plain.values[rank:])
    domain = Domain.of(plain.loops, (offset, *plain.values), plain.guards, ranges).in_digits()
    for loop in domain.loops:
        extent = domain.extent(loop).const
        if extent > MAX_BOX:
            # Whole multiples of 8 keep every box aligned.
            fits = (n for n in range(MAX_BOX, 0, -8) if extent % n == 0)
            step = next(fits, None)
            if step is None:
                why = f"a box would be {extent} long, and TMA's limit is {MAX_BOX}"
                raise Mismatch(why, "shrink the tile, or make its extent a multiple of 8")
            domain = domain.split(loop, Sum.of(step)) or domain
    return domain


def _widened(domain: Domain, tensor: Buffer, shared: Buffer, rank: int) -> Ranges:
    """A tile that ends with the tensor's rows may run on to the end of the shared buffer's."""
    memory = MemoryMap(shared, domain.ranges)
    loop = domain.values[-1].atom
    if not isinstance(loop, Var) or loop not in domain.loops:
        return domain.ranges
    end = domain.values[rank - 1] - loop + domain.extent(loop)
    at_edge = domain.ranges.proves(end - MemoryMap(tensor, domain.ranges).shape[-1])
    return domain.ranges.with_loops({loop: memory.shape[-1]}) if at_edge else domain.ranges


def _check_box(boxes: Boxes, shared_offset: Sum, size: int) -> None:
    row = boxes.box[0] * size
    name = boxes.shared.name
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
    if not is_multiple(shared_offset * size, boxes.alignment):
        raise Mismatch(
            f"each box must start at a multiple of {boxes.alignment} bytes of {name}, and these "
            f"{boxes.box_bytes}-byte boxes do not",
            "a tile with a multiple of 8 rows, and no padding",
        )
