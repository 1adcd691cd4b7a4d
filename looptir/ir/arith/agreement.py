"""What two runs of some loops must agree on when they reach the same indices."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from looptir.ir.arith.divide import floordiv, floormod
from looptir.ir.arith.normal import (
    ZERO,
    Apply,
    Atom,
    Div,
    Mod,
    Product,
    Sum,
    atom_reads_memory,
    atom_variables,
    monomial,
    parts,
)
from looptir.ir.arith.ranges import Ranges
from looptir.ir.expr import Var

Equation = tuple[Sum, Sum]  # the left side belongs to the first run, the right to the second


class _Never(Exception):
    """The equations have no solution."""


class Agreement:
    """The consequences of `left == right`, where each side has its own copy of every loop.

    The loops in `same` have one value on both sides. So has whatever is no loop, nor `varying`.
    """

    def __init__(
        self,
        left: Sequence[Sum],
        right: Sequence[Sum],
        ranges: tuple[Ranges, Ranges],
        same: Iterable[Var] = (),
        varying: Iterable[Var] = (),
    ) -> None:
        self._left, self._right = ranges
        loops = self._left.extents | self._right.extents
        self._unknown = {var for var, extent in loops.items() if extent != 1}.union(varying)
        self._unknown.difference_update(same)
        self._known: set[Atom] = set()
        self._equations: dict[Equation, None] = dict.fromkeys(zip(left, right, strict=True))
        # A ragged tile can leave a loop, or a digit of one, with only its first iteration.
        for digit in (Sum.of(atom) for fact in self._left.facts for atom in fact.terms):
            if self._left.bounds(digit) == (0, 0) == self._right.bounds(digit):
                self._equations[digit, digit] = None
        self._cancelled: dict[Equation, Equation] = {}  # until another atom becomes known
        self._peeled: set[Equation] = set()  # What peeling finds does not change with time.
        self.impossible = False
        try:
            while self._deduce():
                pass
        except _Never:
            self.impossible = True

    def forces(self, loop: Var) -> bool:
        """Whether both runs must be in the same iteration of `loop`."""
        return self.impossible or loop not in self._unknown

    def equal(self, left: Sum, right: Sum) -> bool:
        """Whether `left` in the first run certainly equals `right` in the second."""
        reduced = self._cancel((left, right))
        if self.impossible or reduced == (ZERO, ZERO):
            return True
        return any(self._cancel(equation) == reduced for equation in self._equations)

    def distance(self, loop: Var) -> int | None:
        """How many iterations of `loop` the second run is ahead, if that is a known constant."""
        if self.forces(loop):
            return 0
        for left, right in map(self._cancel, self._equations):
            if left.terms == right.terms and list(left.terms) == [loop]:
                return (left.const - right.const) // left.terms[loop]
        return None

    def _is_known(self, atom: Atom) -> bool:
        if atom in self._known:
            return True
        if isinstance(atom, Var):
            return atom not in self._unknown
        if atom_variables(atom).isdisjoint(self._unknown):
            return not atom_reads_memory(atom)
        inside = [inner for part in parts(atom) for inner in part.terms] if self._known else []
        return bool(inside) and all(map(self._is_known, inside))

    def _cancel(self, equation: Equation) -> Equation:
        if (cancelled := self._cancelled.get(equation)) is None:
            left, right = cancelled = equation
            known = {atom: c for atom, c in left.terms.items() if self._is_known(atom)}
            if known or left.const:
                common = Sum(known, left.const)
                rest = left - common
                cancelled = rest, rest if right is left else right - common
            self._cancelled[equation] = cancelled
        return cancelled

    def _deduce(self) -> bool:
        """One round over the equations; whether it learned anything."""
        before = len(self._equations), len(self._known)
        for equation in list(self._equations):
            # Cancelling first can hide the sum that a fact bounds, so try it both ways.
            cancelled = self._cancel(equation)
            for form in (equation,) if cancelled is equation else (cancelled, equation):
                left, right = form
                if not left.terms and not right.terms and left.const == right.const:
                    continue
                found = self._match_atoms(left, right)
                if form not in self._peeled:
                    self._peeled.add(form)
                    self._check_solvable(left, right)
                    found += self._peel(left, right)
                for new in found or self._peel_by_size(left, right):
                    self._equations[new] = None
        return before != (len(self._equations), len(self._known))

    def _difference(self, left: Sum, right: Sum) -> tuple[int | float, int | float]:
        left_low, left_high = self._left.bounds(left)
        right_low, right_high = self._right.bounds(right)
        return left_low - right_high, left_high - right_low

    def _check_solvable(self, left: Sum, right: Sum) -> None:
        low, high = self._difference(left, right)
        step = math.gcd(*left.terms.values(), *right.terms.values())
        if low > 0 or high < 0 or (step and (left.const - right.const) % step):
            raise _Never

    def _match_atoms(self, left: Sum, right: Sum) -> list[Equation]:
        """From `c * a + k == c * b + k`, learn about the atoms `a` and `b`."""
        if len(left.terms) != 1 or len(right.terms) != 1 or left.const != right.const:
            return []
        [(a, a_scale)], [(b, b_scale)] = left.terms.items(), right.terms.items()
        if a_scale != b_scale:
            return []
        found = [(left, right) if a_scale == 1 and not left.const else (Sum.of(a), Sum.of(b))]
        if a == b and a not in self._known:
            self._known.add(a)
            self._cancelled.clear()
            if isinstance(a, Var):
                self._unknown.discard(a)
        if isinstance(a, Mod) and isinstance(b, Mod) and self._same_quotient(a, b):
            found.append((a.source, b.source))
        if isinstance(a, Div) and isinstance(b, Div) and self._same_remainder(a, b):
            found.append((a.source, b.source))
        if isinstance(a, Apply) and isinstance(b, Apply) and self._same_tile(a, b):
            found.append((a.args[0], b.args[0]))
        return found

    def _same_quotient(self, a: Mod, b: Mod) -> bool:
        if not self.equal(a.divisor, b.divisor):
            return False
        low, high = self._difference(*self._cancel((a.source, b.source)))
        if not a.divisor.terms and -a.divisor.const < low and high < a.divisor.const:
            return True
        return self.equal(
            floordiv(a.source, a.divisor, self._left), floordiv(b.source, b.divisor, self._right)
        )

    def _same_remainder(self, a: Div, b: Div) -> bool:
        """Only for the quotient of a remainder, whose own remainder has a simpler form."""
        if not isinstance(a.source.atom, Mod) or not self.equal(a.divisor, b.divisor):
            return False
        return self.equal(
            floormod(a.source, a.divisor, self._left), floormod(b.source, b.divisor, self._right)
        )

    def _same_tile(self, a: Apply, b: Apply) -> bool:
        if a.op != b.op or not a.coordinates or not all(map(self.equal, a.args[1:], b.args[1:])):
            return False
        pairs = zip(a.coordinates, b.coordinates, strict=True)
        return all(self.equal(Sum.of(x), Sum.of(y)) for x, y in pairs if x != a)

    def _peel(self, left: Sum, right: Sum) -> list[Equation]:
        """Split one equation into a high and a low digit, where nothing carries between them."""
        if max(len(left.terms), len(right.terms)) < 2:
            return []
        steps = {abs(c) for side in (left, right) for c in side.terms.values()}
        steps |= {math.gcd(a, b) for a in steps for b in steps}
        for step in sorted(steps - {1}, reverse=True):
            (left_high, left_low), (right_high, right_low) = left.split(step), right.split(step)
            low, high = self._difference(left_low, right_low)
            if isinstance(low, float) or isinstance(high, float):
                continue
            first, last = -(-low // step), high // step
            if first > last:
                raise _Never
            if first == last and (left_low.terms or right_low.terms):
                return [(left_high + first, right_high), (left_low - first * step, right_low)]
        return []

    def _peel_by_size(self, left: Sum, right: Sum) -> list[Equation]:
        for atom, coefficient in left.terms.items():
            if not isinstance(atom, Product):
                continue
            step = monomial(tuple(filter(self._is_known, atom.factors))) * abs(coefficient)
            if not step.terms or self._is_known(atom):
                continue
            (left_high, left_low), (right_high, right_low) = left.split(step), right.split(step)
            if self._left.proves_within(left_low, step) and self._right.proves_within(
                right_low, step
            ):
                return [(left_high, right_high), (left_low, right_low)]
        return []
