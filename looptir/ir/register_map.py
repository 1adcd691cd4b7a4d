"""From a fragment's indices to the thread and the register that hold the element."""

from __future__ import annotations

import math
from collections.abc import Sequence

from looptir.ir.arith import Ranges, Sum, floordiv, floormod, recombine
from looptir.ir.expr import Buffer, Const
from looptir.ir.layout import Fragment, Mode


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
        return self._number(self.layout.threads, indices)

    def register(self, indices: Sequence[Sum]) -> Sum:
        return self._number(self.register_modes, indices)

    def _number(self, modes: Sequence[Mode], indices: Sequence[Sum]) -> Sum:
        number, weight = Sum(), 1
        for mode in modes:
            steps = floordiv(indices[mode.axis], mode.stride, self.ranges)
            number += floormod(steps, mode.extent, self.ranges) * weight
            weight *= mode.extent
        return recombine(number, self.ranges)
