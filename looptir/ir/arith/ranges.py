"""What is known about variables at a point of the program, and the bounds that follow."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping

from looptir.ir.arith.normal import Apply, Atom, Div, Mod, Opaque, Product, Sum, monomial
from looptir.ir.expr import Binary, Cast, Const, Expr, Select, Var

Bound = int | float  # a float is infinite
Interval = tuple[Bound, Bound]  # both ends included
EVERYTHING: Interval = (-math.inf, math.inf)

_PROOF_DEPTH = 4


class Ranges:
    """Loop variables lie in `range(extent)`, sizes in `[0, size_limit]`, and each fact is `>= 0`.

    Nothing is known of other variables. Immutable.
    """

    __slots__ = ("_bounds", "_intervals", "_plain", "extents", "facts", "size_limit", "sizes")

    def __init__(
        self,
        extents: Mapping[Var, Sum] | None = None,
        sizes: frozenset[Var] = frozenset(),
        facts: tuple[Sum, ...] = (),
        size_limit: Bound = math.inf,
    ) -> None:
        self.extents = dict(extents or {})
        self.sizes = sizes
        self.facts = facts
        self.size_limit = size_limit
        self._intervals: dict[Atom, Interval] = {}
        self._bounds: dict[Sum, Interval] = {}
        self._plain: Ranges | None = None

    @staticmethod
    @functools.lru_cache(64)
    def of_sizes(sizes: frozenset[Var]) -> Ranges:
        """Outside all loops."""
        return Ranges(sizes=sizes)

    def with_loops(self, extents: Mapping[Var, Sum]) -> Ranges:
        return _with_loops(self, tuple(extents.items()))

    def with_facts(self, facts: Iterable[Sum]) -> Ranges:
        # A fact about memory may stop holding at the next store.
        lasting = [fact for fact in facts if not fact.reads_memory and self.interval(fact)[0] < 0]
        if not lasting:
            return self
        return _with_facts(self.without_facts(), tuple(dict.fromkeys([*self.facts, *lasting])))

    def without_facts(self) -> Ranges:
        if self.facts and self._plain is None:
            self._plain = Ranges(self.extents, self.sizes, (), self.size_limit)
        return self._plain or self

    def with_size_limit(self, limit: int) -> Ranges:
        """Without the facts."""
        return _with_size_limit(self.without_facts(), limit)

    def interval(self, value: Sum) -> Interval:
        """Cheap bounds that take the atoms as independent and ignore the facts."""
        low: Bound = value.const
        high: Bound = value.const
        for atom, coefficient in value.terms.items():
            least, most = self._intervals.get(atom) or self.atom_interval(atom)
            low += coefficient * (least if coefficient > 0 else most)
            high += coefficient * (most if coefficient > 0 else least)
        return low, high

    def atom_interval(self, atom: Atom) -> Interval:
        known = self._intervals.get(atom)
        if known is None:
            known = self._intervals[atom] = self._find_interval(atom)
        return known

    def _find_interval(self, atom: Atom) -> Interval:
        match atom:
            case Var() if atom in self.extents:
                return 0, max(self.interval(self.extents[atom])[1] - 1, 0)
            case Var() if atom in self.sizes:
                return 0, self.size_limit if atom.dtype.bits == 32 else math.inf
            case Var():
                plain = atom.dtype.bits < 32 or self.size_limit < math.inf
                return (atom.dtype.lowest, atom.dtype.highest) if plain else EVERYTHING
            case Div(source, divisor):
                low, high = self.interval(source)
                if divisor.terms:
                    return min(low, 0), max(high, 0)
                return _floor(low, divisor.const), _floor(high, divisor.const)
            case Mod(source, divisor):
                low, high = self.interval(source)
                top = max(self.interval(divisor)[1] - 1, 0)
                return 0, min(top, high) if low >= 0 else top
            case Product(factors):
                result: Interval = (1, 1)
                for factor in factors:
                    result = _times(result, self.atom_interval(factor))
                return result
            case Apply("min" | "max" as op, args):
                pick = min if op == "min" else max
                lows, highs = zip(*map(self.interval, args), strict=True)
                return pick(lows), pick(highs)
            case Apply("&", args):
                return 0, min(self.interval(arg)[1] for arg in args)
            case Apply("|" | "^", args):
                top = max(self.interval(arg)[1] for arg in args)
                return 0, top if isinstance(top, float) else (1 << top.bit_length()) - 1
            case Apply():
                return 0, max(self.interval(atom.coordinates[atom])[1] - 1, 0)
            case Opaque(expr):
                return _opaque_interval(expr)

    def bounds(self, value: Sum) -> Interval:
        """Bounds that use the facts."""
        if not self.facts:
            return self.interval(value)
        if value not in self._bounds:
            low, high = self._lowest(value, 2, math.inf), -self._lowest(-value, 2, math.inf)
            self._bounds[value] = low, high
        return self._bounds[value]

    def proves(self, fact: Sum) -> bool:
        """Whether `fact >= 0` certainly holds."""
        low, high = self.interval(fact)
        return low >= 0 or (high >= 0 and self._lowest(fact, _PROOF_DEPTH, 0) >= 0)

    def proves_within(self, value: Sum, extent: Sum | int) -> bool:
        return self.proves(value) and self.proves(Sum.of(extent) - 1 - value)

    def _lowest(self, value: Sum, depth: int, enough: Bound) -> Bound:
        """A lower bound, found by subtracting non-negative quantities that cancel an atom."""
        best = self.interval(value)[0]
        if depth == 0 or best >= enough:
            return best
        tried: set[Sum] = set()
        for atom, coefficient in sorted(value.terms.items(), key=lambda term: -abs(term[1])):
            for fact in self._facts_about(atom, coefficient > 0):
                if fact in tried:
                    continue
                tried.add(fact)
                shared = math.gcd(coefficient, fact.terms[atom])
                scale = abs(fact.terms[atom]) // shared
                rest = value * scale - fact * (abs(coefficient) // shared)
                lowest = self._lowest(rest, depth - 1, (enough - 1) * scale + 1)
                best = max(best, -_floor(-lowest, scale))
                if best >= enough:
                    return best
            if enough == 0 and self._by_cases(value, atom, depth):
                return 0
        return best

    def _by_cases(self, value: Sum, atom: Atom, depth: int) -> bool:
        """Prove `value >= 0` in the ways that are not a subtraction."""
        coefficient = value.terms[atom]
        rest = value - Sum({atom: coefficient})
        match atom:
            case Div(source, divisor) if divisor.terms and coefficient == -1:
                cases = [(rest + 1) * divisor - 1 - source]
            case Apply("min" | "max" as op, args) if (op == "min") == (coefficient > 0):
                cases = [rest + arg * coefficient for arg in args]
            case _:
                return False
        return all(self._lowest(case, depth - 1, 0) >= 0 for case in cases)

    def _facts_about(self, atom: Atom, from_below: bool) -> Iterator[Sum]:
        for fact in (*self.facts, *self._definition(atom)):
            if atom in fact.terms and (fact.terms[atom] > 0) == from_below:
                yield fact

    def _definition(self, atom: Atom) -> Iterator[Sum]:
        """What holds of an atom beyond its interval."""
        match atom:
            case Var() if atom in self.extents and self.extents[atom].terms:
                yield unclamped(self.extents[atom]) - 1 - atom
            case Div(source, divisor) if not divisor.terms:
                yield source - divisor * atom
                yield divisor * atom + divisor - 1 - source
            case Mod(_, divisor) if divisor.terms:
                yield divisor - 1 - atom
            case Apply("min", args):
                yield from (arg - atom for arg in args)
            case Apply("max", args):
                yield from (-arg + atom for arg in args)
            case Apply() if atom.coordinates:
                yield atom.coordinates[atom] - 1 - atom
            case Product(factors):
                for position, factor in enumerate(factors):
                    others = monomial(factors[:position] + factors[position + 1 :])
                    if self.interval(others)[0] >= 0 and factor in self.extents:
                        assert isinstance(factor, Var)
                        yield others * (self.extents[factor] - 1 - factor)


# Most steps and passes leave most loops alone. The same loops and facts give the same object, so
# what was worked out under it serves again.
_REMEMBERED = 1024


@functools.lru_cache(_REMEMBERED)
def _with_loops(outside: Ranges, extents: tuple[tuple[Var, Sum], ...]) -> Ranges:
    if outside.facts:
        return _with_facts(_with_loops(outside.without_facts(), extents), outside.facts)
    return Ranges(outside.extents | dict(extents), outside.sizes, (), outside.size_limit)


@functools.lru_cache(_REMEMBERED)
def _with_facts(plain: Ranges, facts: tuple[Sum, ...]) -> Ranges:
    ranges = Ranges(plain.extents, plain.sizes, facts, plain.size_limit)
    ranges._plain, ranges._intervals = plain, plain._intervals  # Intervals ignore the facts.
    return ranges


@functools.lru_cache(_REMEMBERED)
def _with_size_limit(plain: Ranges, limit: int) -> Ranges:
    return Ranges(plain.extents, plain.sizes, (), limit)


def unclamped(extent: Sum) -> Sum:
    """An extent of `max(n, 0)` is `n` inside its loop."""
    atom = extent.atom
    is_clamped = isinstance(atom, Apply) and atom.op == "max" and atom.args[1] == 0
    return atom.args[0] if isinstance(atom, Apply) and is_clamped else extent


def _floor(bound: Bound, divisor: int) -> Bound:
    return bound if isinstance(bound, float) else bound // divisor


def _times(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _opaque_interval(expr: Expr) -> Interval:
    whole = (expr.dtype.lowest, expr.dtype.highest)
    match expr:
        case Const(value):
            return int(value), int(value)
        case Cast(_, value) if not value.dtype.is_float:
            low, high = _opaque_interval(value)
            return (low, high) if whole[0] <= low and high <= whole[1] else whole
        case Select(_, a, b):
            lows, highs = zip(_opaque_interval(a), _opaque_interval(b), strict=True)
            return min(lows), max(highs)
        case Binary("&", _, Const(mask)) | Binary("&", Const(mask), _) if mask >= 0:
            return 0, int(mask)
    return whole
