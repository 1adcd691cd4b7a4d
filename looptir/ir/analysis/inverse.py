"""Solving indices for the loops that reach an element."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from looptir.ir.analysis.access import Access
from looptir.ir.arith import Domain, Ranges, Sum, atom_variables, floordiv, floormod, substitute_sum
from looptir.ir.expr import Var


@dataclass(frozen=True, slots=True)
class Inverse:
    """The loops that an element determines. At an element that is never reached, it gives junk."""

    element: tuple[Var, ...]
    loops: Mapping[Var, Sum]  # in terms of `element`

    def at(self, indices: Sequence[Sum], ranges: Ranges) -> dict[Var, Sum]:
        point = dict(zip(self.element, indices, strict=True))
        return {var: substitute_sum(value, point, ranges) for var, value in self.loops.items()}


def invert(access: Access, running: Collection[Var]) -> Inverse:
    """Solve the indices of `access` for the loops `running`, as far as they determine them."""
    loops = [var for var in access.site.loop_vars if var in running]
    domain = Domain.of(loops, access.indices, (), access.site.loop_ranges).canonical()
    element = tuple(Var(f"index{axis}") for axis in range(len(access.indices)))
    solved: dict[Var, Sum] = {}
    while True:
        before = len(solved)
        for value, index in zip(domain.values, element, strict=True):
            unknown = set(domain.loops).difference(solved)
            moving, known = _unknown_terms(value, unknown)
            if moving.terms and not value.reads_memory:
                rest = Sum.of(index) - substitute_sum(known, solved, domain.ranges)
                solved |= _digits(rest, moving, domain)
        if len(solved) == before:
            break
    values = {v: substitute_sum(old, solved, domain.ranges) for v, old in domain.originals.items()}
    determined = {
        v: value for v, value in values.items() if value.variables.isdisjoint(domain.loops)
    }
    return Inverse(element, determined)


def _unknown_terms(value: Sum, unknown: set[Var]) -> tuple[Sum, Sum]:
    return value.partition(lambda atom: atom_variables(atom) & unknown)


def _digits(total: Sum, moving: Sum, domain: Domain) -> dict[Var, Sum]:
    """The loops in `moving == total`, if each step is longer than the reach of all smaller ones."""
    steps: list[tuple[Var, int]] = []
    reach = Sum()
    for loop, step in sorted(moving.terms.items(), key=lambda term: abs(term[1])):
        if not isinstance(loop, Var) or not domain.ranges.proves(abs(step) - 1 - reach):
            return {}
        last = domain.extent(loop) - 1
        if not last.variables.isdisjoint(domain.loops) and step < 0:
            return {}
        reach += last * abs(step)
        total -= last * min(step, 0)  # A falling loop is counted from its end.
        steps.append((loop, step))
    digits: dict[Var, Sum] = {}
    for loop, step in reversed(steps):
        digit = floordiv(total, abs(step), domain.ranges)
        digits[loop] = digit if step > 0 else domain.extent(loop) - 1 - digit
        total = floormod(total, abs(step), domain.ranges)
    return digits
