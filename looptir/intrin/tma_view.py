"""A global tensor as a tensor map may describe it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from looptir.intrin.tile import Tile
from looptir.ir.arith import Sum
from looptir.ir.arith.divide import recombine
from looptir.ir.arith.normal import Div, Mod, atom_variables
from looptir.ir.expr import Buffer, Load
from looptir.ir.memory_map import MemoryMap


@dataclass(frozen=True, slots=True)
class Dimension:
    extent: Sum
    stride: Sum  # in elements
    index: Sum
    # If it joins dimensions whose strides are symbolic: `(stride, stride without a gap, extent)`.
    seams: tuple[tuple[Sum, Sum, Sum], ...] = ()


@dataclass(frozen=True, slots=True)
class View:
    """An access to `buffer`, outermost dimension first."""

    buffer: Buffer
    dimensions: tuple[Dimension, ...]

    @staticmethod
    def of(access: Load, tile: Tile) -> View:
        memory = MemoryMap(access.buffer, tile.ranges)
        each = map(Dimension, memory.shape, memory.strides, tile.indices(access))
        return View(access.buffer, tuple(each))

    @property
    def indices(self) -> tuple[Sum, ...]:
        return tuple(dimension.index for dimension in self.dimensions)

    @property
    def inside(self) -> list[Sum]:
        """The facts which say that the element exists."""
        room = [fact for d in self.dimensions for fact in _undivided(d.extent - 1 - d.index)]
        return [*self.indices, *room]

    def at(self, indices: tuple[Sum, ...]) -> View:
        pairs = zip(self.dimensions, indices, strict=True)
        return View(self.buffer, tuple(replace(d, index=index) for d, index in pairs))

    def flattened(self, tile: Tile) -> View:
        """Neighbouring dimensions become one where their indices are digits of one number.

        So `Y[m // 49, m // 7 % 7, m % 7, k]` is row `m` of a matrix.
        """
        done: list[Dimension] = []
        for outer in reversed(self.dimensions):
            if done and (joined := _joined(outer, done[0], tile)):
                done[0] = joined
            else:
                done.insert(0, outer)
        return View(self.buffer, tuple(done))


def _undivided(fact: Sum) -> list[Sum]:
    """The fact, and other ways to say it: `m // 49 <= 2` is `m <= 146`."""
    for atom, coefficient in fact.terms.items():
        if isinstance(atom, Div) and coefficient == -1 and not atom.divisor.terms:
            return [fact, *_undivided((fact + atom + 1) * atom.divisor - 1 - atom.source)]
    return [fact]


def _joined(outer: Dimension, inner: Dimension, tile: Tile) -> Dimension | None:
    ranges = tile.ranges
    # An index that could leave its dimension would land in the next row, and not off the edge.
    stays_inside = ranges.without_facts().proves_within(inner.index, inner.extent)
    dense = inner.stride * inner.extent
    is_assumed = bool((outer.stride - dense).terms) and outer.extent != 1 != inner.extent
    if not (outer.stride == dense or is_assumed) or not stays_inside:
        return None
    index = recombine(outer.index * inner.extent + inner.index, ranges)
    before = _digits(inner.index, tile)
    is_simpler = before and _digits(index, tile) < before + _digits(outer.index, tile)
    if outer.extent != 1 != inner.extent and not is_simpler:
        return None
    seams = (*outer.seams, *inner.seams, *[(outer.stride, dense, outer.extent)] * is_assumed)
    return Dimension(outer.extent * inner.extent, inner.stride, index, seams)


def _digits(index: Sum, tile: Tile) -> int:
    """How many quotients and remainders of the tile's loops it has."""
    digits = (atom for atom in index.all_atoms() if isinstance(atom, Div | Mod))
    return sum(not atom_variables(atom).isdisjoint(tile.loops) for atom in digits)
