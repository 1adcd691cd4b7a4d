"""Undoing splits and fuses: a change of loop variables that leaves indices as plain as can be."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from looptir.ir.arith.conditions import tighten
from looptir.ir.arith.convert import map_atoms, substitute_sum
from looptir.ir.arith.divide import floordiv, floormod
from looptir.ir.arith.normal import (
    ZERO,
    Apply,
    Atom,
    Div,
    Mod,
    Opaque,
    Product,
    Sum,
    atom_variables,
    parts,
)
from looptir.ir.arith.ranges import Ranges, unclamped
from looptir.ir.dtype import INT32, INT64
from looptir.ir.expr import Var

_MAX_REWRITES = 200


@dataclass(frozen=True, slots=True)
class Domain:
    """`values`, as `loops` run over their ranges wherever every guard is `>= 0`.

    Each rewrite is a bijection between the points where the guards hold.
    """

    loops: tuple[Var, ...]
    values: tuple[Sum, ...]
    guards: tuple[Sum, ...]
    ranges: Ranges  # of `loops` and of everything outside; it has no facts
    originals: Mapping[Var, Sum]  # the first loops in terms of these, where that can be said

    @staticmethod
    def of(
        loops: Iterable[Var], values: Iterable[Sum], guards: Iterable[Sum], ranges: Ranges
    ) -> Domain:
        loops = tuple(loops)
        originals = {v: Sum() if ranges.extents[v] == 1 else Sum.of(v) for v in loops}
        running = tuple(var for var in loops if ranges.extents[var] != 1)
        return Domain(running, tuple(values), tuple(guards), ranges.without_facts(), originals)

    def extent(self, loop: Var) -> Sum:
        return self.ranges.extents[loop]

    def canonical(self) -> Domain:
        """Merge loops that only appear as one split index; split those that appear as digits."""
        domain = functools.reduce(Domain._unnarrowed, self.loops, self)
        for _ in range(_MAX_REWRITES):
            simpler = domain._apply_guard() or domain._merge() or domain._separate(any_order=True)
            if simpler is None:
                break
            domain = simpler
        return domain

    def in_digits(self) -> Domain:
        """Only split: every `loop // n` and `loop % n` becomes a loop of its own."""
        domain = self
        while simpler := domain._separate():
            domain = simpler
        return domain

    def _is_free(self, loop: Var) -> bool:
        """Whether no loop's extent involves it, and its own involves none of the loops."""
        used = any(loop in self.extent(other).variables for other in self.loops)
        return not used and self.extent(loop).variables.isdisjoint(self.loops)

    def _changed(
        self, old: Mapping[Var, Sum], new: Mapping[Var, Sum], guards: Sequence[Sum] = ()
    ) -> Domain:
        """The loops `old` (with their values) give way to `new` (with their extents)."""
        ranges = self.ranges.with_loops(new)
        units = {var: Sum() for var, extent in new.items() if extent == 1}
        old = {var: substitute_sum(value, units, ranges) for var, value in old.items()}

        def moved(value: Sum) -> Sum:
            return substitute_sum(value, old, ranges)

        first = next(position for position, var in enumerate(self.loops) if var in old)
        loops = [var for var in self.loops if var not in old]
        loops[first:first] = [var for var in new if var not in units]
        tight = (tighten(moved(guard), ranges) for guard in (*self.guards, *guards))
        kept = tuple(dict.fromkeys(guard for guard in tight if not ranges.proves(guard)))
        originals = {var: moved(value) for var, value in self.originals.items()}
        return Domain(tuple(loops), tuple(map(moved, self.values)), kept, ranges, originals)

    def _unnarrowed(self, loop: Var) -> Domain:
        """An extent such as `(n - 1 - sm) // 4 + 1` is the guard `loop * 4 + sm < n` again."""
        extent = unclamped(self.extent(loop))
        if extent.variables.isdisjoint(self.loops):
            return self
        moving, rest = extent.partition(lambda atom: atom_variables(atom) & set(self.loops))
        if not isinstance(quotient := moving.atom, Div) or quotient.divisor.terms:
            return self
        zeros = dict.fromkeys(self.loops, ZERO)
        first = substitute_sum(quotient.source, zeros, self.ranges)
        if not self.ranges.proves(first - quotient.source):
            return self
        ranges = self.ranges.with_loops({loop: substitute_sum(extent, zeros, self.ranges)})
        guard = tighten(quotient.source + (rest - 1 - loop) * quotient.divisor, ranges)
        known = ranges.with_facts(self.guards).proves(guard)
        return replace(self, ranges=ranges, guards=self.guards if known else (*self.guards, guard))

    def _apply_guard(self) -> Domain | None:
        """A guard that only bounds one loop by a constant or a size shortens that loop."""
        for guard in self.guards:
            mentioned = [loop for loop in self.loops if loop in guard.variables]
            if len(mentioned) != 1 or not self._is_free(loop := mentioned[0]):
                continue
            sign = guard.terms.get(loop, 0)
            rest = guard - Sum({loop: sign})
            if abs(sign) != 1 or not rest.variables <= self.ranges.sizes or rest.reads_memory:
                continue
            start, extent = (Sum(), rest + 1) if sign < 0 else (-rest, self.extent(loop) + rest)
            shorter = self.ranges.proves(self.extent(loop) - extent)
            if shorter and self.ranges.interval(extent)[1] > 0:
                var = Var(loop.name, loop.dtype)
                return self._changed({loop: start + var}, {var: extent})
        return None

    def _merge(self) -> Domain | None:
        sums = list(self._sums())
        hidden = {
            var
            for value in sums
            for atom in value.terms
            if isinstance(atom, Opaque)
            for var in atom_variables(atom)
        }
        slopes = {
            loop: [_slope(value, loop) for value in sums]
            for loop in self.loops
            if loop not in hidden and self._is_free(loop)
        }
        # An empty loop is no digit of anything.
        wanted = {
            inner: [slope * self.extent(inner) if slope != 0 else slope for slope in own]
            for inner, own in slopes.items()
            if self.ranges.interval(self.extent(inner))[1] > 0 and any(s != 0 for s in own)
        }
        for outer, inner in itertools.permutations(slopes, 2):
            if inner not in wanted:
                continue
            misfits = len(sums) - sum(map(operator.eq, slopes[outer], wanted[inner]))
            if misfits > len(self.guards):
                continue
            step = self.extent(inner)
            guards = tuple(_loosened(guard, outer, inner, step) for guard in self.guards)
            if misfits == sum(new is not old for new, old in zip(guards, self.guards, strict=True)):
                extent = self.extent(outer) * step
                wide = INT64 in (outer.dtype, inner.dtype) or extent.const > INT32.highest
                var = Var(inner.name, INT64 if wide else INT32)
                return replace(self, guards=guards)._merged(outer, inner, var, extent)
        return None

    def _merged(self, outer: Var, inner: Var, var: Var, extent: Sum) -> Domain:
        # The values see only `outer * step + inner`, so they need no digits; the originals do.
        bare = replace(self, originals={})
        merged = bare._changed({outer: ZERO, inner: Sum.of(var)}, {var: extent})
        step, whole, ranges = self.extent(inner), Sum.of(var), merged.ranges
        digits = {outer: floordiv(whole, step, ranges), inner: floormod(whole, step, ranges)}
        originals = {v: substitute_sum(old, digits, ranges) for v, old in self.originals.items()}
        return replace(merged, originals=originals)

    def _sums(self) -> Iterator[Sum]:
        for value in (*self.values, *self.guards):
            yield value
            for atom in value.all_atoms():
                if isinstance(atom, Div | Mod | Apply):
                    yield from parts(atom)

    def _separate(self, any_order: bool = False) -> Domain | None:
        atoms = (atom for value in self.values for atom in value.all_atoms())
        digits = [atom for atom in atoms if isinstance(atom, Div | Mod | Apply)]
        # A cut by `2 * n` leaves a loop that 2 can cut again; the other way round gets stuck.
        for atom in sorted(digits, key=lambda a: isinstance(a, Apply) or not a.divisor.terms):
            source = parts(atom)[0]
            shift = max(source.const, 0) if any_order and not isinstance(atom, Apply) else 0
            loop = (source - shift).atom
            if not isinstance(loop, Var) or loop not in self.loops or not self._is_free(loop):
                continue
            if isinstance(atom, Apply):
                # A raster still takes each row and each column in ascending order.
                is_undone = atom.coordinates and (any_order or atom.op != "zigzag")
                simpler = self._in_plain_order(loop, atom) if is_undone else None
            else:
                simpler = self.split(loop, atom.divisor, shift)
            if simpler:
                return simpler
        return None

    def split(self, loop: Var, step: Sum, shift: int = 0) -> Domain | None:
        """`loop + shift` as two loops, the inner of extent `step`; None if that cannot be said."""
        extent = self.extent(loop) + shift
        count, rest = extent.split(step)
        if not step.variables <= self.ranges.sizes or (rest != 0 and step.terms):
            return None
        if rest != 0:
            count = floordiv(extent + step - 1, step, self.ranges)
        high, low = Var(f"{loop.name}_0", loop.dtype), Var(f"{loop.name}_1", loop.dtype)
        guards = [extent - shift - 1 - loop] if rest != 0 else []
        guards += [Sum.of(loop)] if shift else []
        return self._changed({loop: step * high + low - shift}, {high: count, low: step}, guards)

    def _in_plain_order(self, loop: Var, coordinate: Apply) -> Domain | None:
        if self.extent(loop) != coordinate.tile_count:
            return None
        extents = coordinate.coordinates
        names: dict[Atom, Var] = {atom: Var(atom.op) for atom in extents}
        ranges = self.ranges.with_loops({names[atom]: extent for atom, extent in extents.items()})

        def named(atom: Atom) -> Sum | None:
            if atom not in names:
                return None
            return Sum() if ranges.extents[names[atom]] == 1 else Sum.of(names[atom])

        values = tuple(map_atoms(value, named, ranges) for value in self.values)
        guards = tuple(map_atoms(guard, named, ranges) for guard in self.guards)
        if any(loop in value.variables for value in values + guards):
            return None
        loops = [var for var in (*self.loops, *names.values()) if ranges.extents[var] != 1]
        originals = {v: old for v, old in self.originals.items() if loop not in old.variables}
        return Domain(tuple(v for v in loops if v is not loop), values, guards, ranges, originals)


def _loosened(guard: Sum, outer: Var, inner: Var, step: Sum) -> Sum:
    """Undoes `tighten`: `i < 3` is `i * 4 + j < 12` again, so that `i` and `j` can merge."""
    sign = guard.terms.get(outer, 0)
    if step.terms or abs(sign) != 1 or inner in guard.variables or _slope(guard, outer) != sign:
        return guard
    return guard * step + (Sum.of(inner) if sign > 0 else step - 1 - inner)


def _slope(value: Sum, loop: Var) -> Sum:
    """What multiplies `loop` at the top level of `value`."""
    if loop not in value.variables:
        return ZERO
    if Product in map(type, value.terms):
        return value.split(Sum.of(loop))[0]
    return Sum(None, value.terms.get(loop, 0))
