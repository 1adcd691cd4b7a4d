"""From a buffer's indices to an offset in memory, or to the thread and register of a fragment."""

from __future__ import annotations

import math
from collections.abc import Sequence

from looptir.ir import make
from looptir.ir.arith import (
    ONE,
    ZERO,
    Ranges,
    Sum,
    floordiv,
    floormod,
    normalize,
    recombine,
    to_expr,
)
from looptir.ir.errors import BuildError
from looptir.ir.expr import Buffer, Const, Expr
from looptir.ir.layout import Cyclic, Fragment, Mode, Swizzle

BANK_LINE = 128  # bytes: the 32 banks of shared memory, once
SWIZZLE_ROWS = 8  # an XOR pattern repeats after this many rows


class MemoryMap:
    """Offsets count elements."""

    def __init__(self, buffer: Buffer, ranges: Ranges) -> None:
        self.buffer = buffer
        self.ranges = ranges
        self.shape = [normalize(extent, ranges) for extent in buffer.shape]
        layout = buffer.layout
        self.layout = layout if isinstance(layout, Swizzle | Cyclic) and self.shape else None
        if self.layout and any(align.axis >= len(self.shape) - 2 for align in buffer.axis_aligns):
            raise BuildError(
                f"{buffer.name} has both a swizzle and storage_align padding; "
                "either one avoids bank conflicts, so drop the other"
            )
        if self.layout:  # Rows are padded to whole panels or units.
            span = self.layout.span if isinstance(self.layout, Swizzle) else self.layout.unit
            step = max(span // buffer.dtype.bytes, 1)
            self.shape[-1] = floordiv(self.shape[-1] + step - 1, step, ranges) * step
        self.strides, self.size = self._strides()

    @property
    def width(self) -> int:
        """The elements in one row of a swizzled panel."""
        assert isinstance(self.layout, Swizzle)
        return self.layout.span // self.buffer.dtype.bytes

    @property
    def unit(self) -> int:
        """The most elements that one vector access can move."""
        run = min(self.layout.unit, 16) if self.layout else 16
        return max(run // self.buffer.dtype.bytes, 1)

    @property
    def alignment(self) -> int:
        """In bytes. The hardware applies a swizzle to addresses, not to offsets."""
        return self.layout.span * SWIZZLE_ROWS if isinstance(self.layout, Swizzle) else 16

    def _strides(self) -> tuple[list[Sum], Sum]:
        if self.buffer.strides is not None:
            given = [normalize(stride, self.ranges) for stride in self.buffer.strides]
            reach = (s * (n - 1) for s, n in zip(given, self.shape, strict=True))
            return given, sum(reach, ONE)
        strides: list[Sum] = []
        covered = ONE
        for axis in reversed(range(len(self.shape))):
            for align in self.buffer.axis_aligns:
                if align.axis == axis:
                    covered += floormod(align.offset - covered, align.factor, self.ranges)
            strides.insert(0, covered)
            covered *= self.shape[axis]
        return strides, covered

    def linear(self, indices: Sequence[Sum]) -> Sum:
        """The offset before any XOR or rotation, which keep aligned runs of `unit` together."""
        terms = [index * stride for index, stride in zip(indices, self.strides, strict=True)]
        if isinstance(self.layout, Swizzle) and len(indices) > 1:
            row, column = indices[-2:]
            panel = floordiv(column, self.width, self.ranges)
            within = floormod(column, self.width, self.ranges)
            terms[-2:] = [(panel * self.shape[-2] + row) * self.width + within]
        return recombine(sum(terms, ZERO), self.ranges)

    def offset(self, indices: Sequence[Sum]) -> Expr:
        match self.layout:
            case Swizzle():
                return self._xored(self.linear(indices), self.layout)
            case Cyclic() if len(indices) > 1:
                indices = [*indices[:-1], self._rotated(indices[-2], indices[-1], self.layout)]
        return to_expr(self.linear(indices), self.ranges)

    def _xored(self, linear: Sum, layout: Swizzle) -> Expr:
        ranges, size = self.ranges, self.buffer.dtype.bytes
        unit, count = layout.unit // size, layout.span // layout.unit
        key = floormod(floordiv(linear, BANK_LINE // size, ranges), count, ranges)
        if key == 0:
            return to_expr(linear, ranges)
        chunk = floormod(floordiv(linear, unit, ranges), count, ranges)
        rest = floordiv(linear, self.width, ranges) * self.width + floormod(linear, unit, ranges)
        moved = make.binary("^", to_expr(chunk, ranges), to_expr(key, ranges))
        return make.add(to_expr(rest, ranges), make.mul(moved, unit))

    def _rotated(self, row: Sum, column: Sum, layout: Cyclic) -> Sum:
        """Rows that would start in the same banks each turn by one more unit.

        Units turn within groups that no bank line cuts, so reading along rows stays conflict-free.
        """
        ranges, unit = self.ranges, max(layout.unit // self.buffer.dtype.bytes, 1)
        per_line = BANK_LINE // layout.unit
        count = floordiv(self.shape[-1], unit, ranges).const
        clashing = math.gcd(count, per_line)
        turn = floormod(floordiv(row, per_line // clashing, ranges), clashing, ranges)
        group = floordiv(column, unit * clashing, ranges)
        chunk = floormod(floordiv(column, unit, ranges) + turn, clashing, ranges)
        return (group * clashing + chunk) * unit + floormod(column, unit, ranges)


class RegisterMap:
    """For a buffer with a `Fragment` layout and a constant shape."""

    def __init__(self, buffer: Buffer, ranges: Ranges) -> None:
        assert isinstance(buffer.layout, Fragment)
        self.layout = buffer.layout
        self.ranges = ranges
        self.register_modes = list(self.layout.registers)
        for axis in range(-1, -len(buffer.shape) - 1, -1):
            extent, tile = buffer.shape[axis], self.layout.tile_extent(axis)
            assert isinstance(extent, Const)
            if int(extent) > tile:
                self.register_modes.append(Mode(-(-int(extent) // tile), axis, tile))

    @property
    def size(self) -> int:
        """The elements that each thread holds."""
        return math.prod(mode.extent for mode in self.register_modes)

    def thread(self, indices: Sequence[Sum]) -> Sum:
        """Of a replicated element's holders, the first."""
        return self._number(self.layout.threads, indices)

    def first_replica(self, thread: Sum) -> Sum:
        """The first thread that holds what this one does."""
        if not self.layout.replica_bits:
            return thread
        number, weight = Sum(), 1
        for mode in self.layout.threads:
            digit = floormod(floordiv(thread, weight, self.ranges), mode.extent, self.ranges)
            number += digit * weight if mode.stride else 0
            weight *= mode.extent
        return recombine(number, self.ranges)

    def register(self, indices: Sequence[Sum]) -> Sum:
        return self._number(self.register_modes, indices)

    def _number(self, modes: Sequence[Mode], indices: Sequence[Sum]) -> Sum:
        number, weight = Sum(), 1
        for mode in modes:
            if mode.stride:
                steps = floordiv(indices[mode.axis], mode.stride, self.ranges)
                number += floormod(steps, mode.extent, self.ranges) * weight
            weight *= mode.extent
        return recombine(number, self.ranges)
