"""Where a buffer's elements physically sit. A layout never changes the program's indices."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from looptir.ir.errors import ArgumentError, ScriptError
from looptir.ir.files import write_text

__all__ = ["Cyclic", "Fragment", "Swizzle", "cyclic", "fragment", "swizzle"]


@dataclass(frozen=True, slots=True)
class Swizzle:
    """Shared memory in column panels `span` bytes wide, each `unit` XORed with its row's bits.

    With 16-byte units this is the pattern that TMA writes and wgmma reads.
    """

    span: int
    unit: int = 16

    def __post_init__(self) -> None:
        span, unit = self.span, self.unit
        if not _are_ints(span) or span not in (32, 64, 128):
            raise ScriptError(f"a swizzle spans 32, 64 or 128 bytes, not {span!r}")
        if not _are_ints(unit) or unit not in (16, 32) or unit >= span:
            raise ScriptError(f"a swizzle's unit is 16 or 32 bytes, below its span, not {unit!r}")

    def __repr__(self) -> str:
        return f"swizzle({self.span})" if self.unit == 16 else f"swizzle({self.span}, {self.unit})"

    def draw(self, shape: Sequence[int] | None = None, dtype: str = "float16") -> Picture:
        """The bank of each element. Without a shape, 8 rows of one float16 panel."""
        return picture_of(self, (8, self.span // 2) if shape is None else shape, dtype)

    def _repr_svg_(self) -> str:
        return self.draw().svg


@dataclass(frozen=True, slots=True)
class Cyclic:
    """Shared memory whose rows are rotated in steps of `unit` bytes; it fits any row width."""

    unit: int = 16

    def __post_init__(self) -> None:
        if not _are_ints(self.unit) or self.unit not in (4, 8, 16, 32):
            raise ScriptError(f"a cyclic layout's unit is 4, 8, 16 or 32 bytes, not {self.unit!r}")

    def __repr__(self) -> str:
        return "cyclic()" if self.unit == 16 else f"cyclic({self.unit})"

    def draw(self, shape: Sequence[int] = (8, 48), dtype: str = "float16") -> Picture:
        """The bank of each element. How far the rows turn depends on their width."""
        return picture_of(self, shape, dtype)

    def _repr_svg_(self) -> str:
        return self.draw().svg


class Mode(NamedTuple):
    """One digit of a thread or register number: it takes `extent` steps of `stride` along `axis`.

    `axis` is negative: it counts from the buffer's last dimension. Threads that differ only in a
    digit of stride 0 each hold a replica of the same elements.
    """

    extent: int
    axis: int
    stride: int


@dataclass(frozen=True, slots=True)
class Fragment:
    """A tile spread over the registers of a warp or a warpgroup. Modes go fastest first.

    A larger buffer is a row-major grid of such tiles.
    """

    threads: tuple[Mode, ...]
    registers: tuple[Mode, ...]

    def __post_init__(self) -> None:
        for modes in (self.threads, self.registers):
            if not isinstance(modes, tuple) or not all(isinstance(mode, Mode) for mode in modes):
                raise ScriptError("make a Fragment with fragment(threads, registers)")
        if self.thread_count not in (32, 128):
            raise ScriptError(f"a fragment spans 32 or 128 threads, not {self.thread_count}")
        if not all(mode.stride for mode in self.registers):
            raise ScriptError("only a thread's digit may have a stride of 0, not a register's")
        _check_covers_once(self._moving)

    @property
    def _moving(self) -> list[Mode]:
        return [mode for mode in self.threads + self.registers if mode.stride]

    @property
    def replica_bits(self) -> int:
        """The bits of a thread's number that tell only which replica it holds."""
        bits, weight = 0, 1
        for mode in self.threads:
            bits |= 0 if mode.stride else (mode.extent - 1) * weight
            weight *= mode.extent
        return bits

    @property
    def thread_count(self) -> int:
        """The threads that hold one tile: 32 or 128."""
        return math.prod(mode.extent for mode in self.threads)

    @property
    def register_count(self) -> int:
        """The elements of one tile that each thread holds."""
        return math.prod(mode.extent for mode in self.registers)

    @property
    def rank(self) -> int:
        """How many of a buffer's last axes a tile spans."""
        return max((-mode.axis for mode in self._moving), default=0)

    def tile_extent(self, axis: int) -> int:
        """A tile's size along `axis`, which is negative."""
        return math.prod(mode.extent for mode in self._moving if mode.axis == axis)

    def __repr__(self) -> str:
        threads = [tuple(mode) for mode in self.threads]
        registers = [tuple(mode) for mode in self.registers]
        return f"fragment({threads}, {registers})"

    def draw(self, shape: Sequence[int] | None = None) -> Picture:
        """The thread that holds each element. Without a shape, of one tile."""
        tile = [self.tile_extent(axis) for axis in range(-self.rank, 0)]
        return picture_of(self, tile if shape is None else shape, "float16")

    def _repr_svg_(self) -> str:
        return self.draw().svg


Layout = Swizzle | Cyclic | Fragment


@functools.singledispatch
def picture_of(layout: object, shape: Sequence[int], dtype: str) -> Picture:
    """The drawing code, which imports the layouts. `ir/__init__.py` registers it."""
    raise NotImplementedError


class AxisAlign(NamedTuple):
    """Raise the stride of `axis` (non-negative) until `stride % factor == offset`."""

    axis: int
    factor: int
    offset: int


def swizzle(span: int = 128, unit: int = 16) -> Swizzle:
    """An XOR swizzle over 32, 64 or 128 bytes. 32-byte units suit 32-bit accumulators."""
    return Swizzle(span, unit)


def cyclic(unit: int = 16) -> Cyclic:
    """A swizzle by rotation, for rows whose width is no power of two."""
    return Cyclic(unit)


def fragment(threads: Sequence[Sequence[int]], registers: Sequence[Sequence[int]]) -> Fragment:
    """A register layout from `(extent, axis, stride)` digits, fastest first.

    The accumulator of `mma` is `fragment([(4, -1, 2), (8, -2, 1)], [(2, -1, 1), (2, -2, 8)])`.
    Its row sums are `fragment([(4, -1, 0), (8, -1, 1)], [(2, -1, 8)])`: four lanes hold each.
    """
    return Fragment(_modes(threads), _modes(registers))


def _check_covers_once(modes: Sequence[Mode]) -> None:
    for axis in {mode.axis for mode in modes}:
        covered = 1
        for mode in sorted((m for m in modes if m.axis == axis), key=lambda m: m.stride):
            if mode.stride != covered:
                raise ScriptError(
                    f"a fragment must hold each element once, but along axis {axis} "
                    f"a stride of {mode.stride} follows digits that cover {covered}"
                )
            covered *= mode.extent


def _modes(digits: Sequence[Sequence[int]]) -> tuple[Mode, ...]:
    def is_mode(digit: object) -> bool:
        if not isinstance(digit, list | tuple) or len(digit) != 3 or not _are_ints(*digit):
            return False
        extent, axis, stride = digit
        return bool(extent > 0 and axis < 0 and stride >= 0)

    if not isinstance(digits, list | tuple) or not all(map(is_mode, digits)):
        raise ScriptError(
            f"a fragment's digits are (extent, negative axis, stride) triples, not {digits!r}"
        )
    return tuple(Mode(*digit) for digit in digits if digit[0] > 1)


def _are_ints(*values: object) -> bool:
    return all(type(value) is int for value in values)


@dataclass(frozen=True, slots=True, repr=False)
class Picture:
    """An SVG drawing of a layout. A notebook displays it."""

    title: str
    svg: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the SVG file."""
        if str(path).lower().endswith((".png", ".jpg", ".jpeg", ".pdf")):
            raise ArgumentError(f"a picture is SVG, so name it .svg, not {str(path)!r}")
        write_text(path, f"{self.svg}\n")

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return f"<Picture of {self.title}>"
