"""The normal form of index arithmetic: a constant plus multiples of atoms, over exact integers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from looptir.ir.expr import Expr, Load, Var
from looptir.ir.make import RASTER_COORDINATES
from looptir.ir.visit import variables, walk_expr


@dataclass(frozen=True, slots=True)
class Div:
    """`source // divisor`, for a positive divisor."""

    source: Sum
    divisor: Sum

    def __hash__(self) -> int:
        return self.source._hash or hash(self.source)


@dataclass(frozen=True, slots=True)
class Mod:
    """`source % divisor`, for a positive divisor."""

    source: Sum
    divisor: Sum

    def __hash__(self) -> int:
        return ~(self.source._hash or hash(self.source))


@dataclass(frozen=True, slots=True)
class Apply:
    """Known only by its bounds: `min`, `max`, a tile order, bitwise logic on naturals."""

    op: str
    args: tuple[Sum, ...]

    def __hash__(self) -> int:
        return self.args[0]._hash or hash(self.args[0])

    @property
    def coordinates(self) -> dict[Apply, Sum]:
        """For a tile order, the atoms that name a tile together, each with its extent.

        They visit each tile once as the position, the first argument, runs over all the tiles.
        """
        if self.op == "zigzag":
            return {self: self.args[1]}
        pair = RASTER_COORDINATES if self.op in RASTER_COORDINATES else ()
        return {Apply(op, self.args): self.args[1 + n] for n, op in enumerate(pair)}

    @property
    def tile_count(self) -> Sum:
        return math.prod(self.coordinates.values(), start=ONE)


@dataclass(frozen=True, slots=True)
class Opaque:
    """What the normal form cannot express: a load, a choice, arithmetic that wraps."""

    expr: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Product:
    """Two or more atoms multiplied, as symbolic sizes need."""

    factors: tuple[Atom, ...]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Product) and Counter(self.factors) == Counter(other.factors)

    def __hash__(self) -> int:
        return hash(frozenset(self.factors))


Atom = Var | Div | Mod | Apply | Opaque | Product


class Sum:
    """Immutable. Terms keep the order they came in, so that output is deterministic."""

    __slots__ = ("_hash", "_variables", "const", "terms")

    def __init__(self, terms: dict[Atom, int] | None = None, const: int = 0) -> None:
        """`terms` is kept, and may be shared, so the caller must not change it afterwards."""
        if terms is None:
            terms = {}
        elif 0 in terms.values():
            terms = {atom: c for atom, c in terms.items() if c}
        self.terms: dict[Atom, int] = terms
        self.const = const
        self._hash: int | None = None
        self._variables: frozenset[Var] | None = None

    @staticmethod
    def of(value: Sum | Atom | int) -> Sum:
        if isinstance(value, Sum):
            return value
        return Sum(None, value) if isinstance(value, int) else Sum({value: 1})

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.const))
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Sum):
            return self.const == other.const and self.terms == other.terms
        return isinstance(other, int) and not self.terms and self.const == other

    def __add__(self, other: Sum | Atom | int) -> Sum:
        return self._plus(other, 1)

    def _plus(self, other: Sum | Atom | int, sign: int) -> Sum:
        if isinstance(other, int):
            return Sum(self.terms, self.const + sign * other) if other else self
        if not isinstance(other, Sum):
            other = Sum({other: 1})
        if not other.terms:
            return Sum(self.terms, self.const + sign * other.const) if other.const else self
        if sign == 1 and not self.terms:
            return Sum(other.terms, self.const + other.const) if self.const else other
        terms = self.terms.copy()  # A copy keeps the atoms' hashes.
        for atom, coefficient in other.terms.items():
            if total := terms.get(atom, 0) + sign * coefficient:
                terms[atom] = total
            else:
                del terms[atom]
        return Sum(terms, self.const + sign * other.const)

    __radd__ = __add__

    def __neg__(self) -> Sum:
        return self * -1

    def __sub__(self, other: Sum | Atom | int) -> Sum:
        return self._plus(other, -1)

    def __rsub__(self, other: int) -> Sum:
        return -self + other

    def __mul__(self, other: Sum | Atom | int) -> Sum:
        if isinstance(other, Sum) and not other.terms:
            other = other.const
        if isinstance(other, int):
            if other == 1:
                return self
            if not self.terms:
                return Sum(None, self.const * other)
            return Sum({atom: c * other for atom, c in self.terms.items()}, self.const * other)
        other = Sum.of(other)
        result = self * other.const + Sum(other.terms) * self.const
        for a, x in self.terms.items():
            for b, y in other.terms.items():
                result += Sum({Product(factors(a) + factors(b)): x * y})
        return result

    __rmul__ = __mul__

    def __repr__(self) -> str:
        parts = [f"{c}*{a.name if isinstance(a, Var) else a}" for a, c in self.terms.items()]
        return f"<{' + '.join([*parts, str(self.const)])}>"

    @property
    def constant(self) -> int | None:
        """Its value, if it has no terms."""
        return None if self.terms else self.const

    @property
    def atom(self) -> Atom | None:
        """The atom, if it is exactly one atom."""
        if self.const == 0 and len(self.terms) == 1:
            [(atom, coefficient)] = self.terms.items()
            return atom if coefficient == 1 else None
        return None

    @property
    def variables(self) -> frozenset[Var]:
        if self._variables is None:
            self._variables = frozenset().union(*map(atom_variables, self.terms))
        return self._variables

    @property
    def reads_memory(self) -> bool:
        return any(map(atom_reads_memory, self.terms))

    def all_atoms(self) -> Iterator[Atom]:
        """Its atoms at any depth, outer ones first."""
        for atom in self.terms:
            yield atom
            if not isinstance(atom, Var):
                for part in parts(atom):
                    yield from part.all_atoms()

    def partition(self, wanted: Callable[[Atom], object]) -> tuple[Sum, Sum]:
        """The wanted terms, and the others with the constant."""
        chosen = Sum({atom: c for atom, c in self.terms.items() if wanted(atom)})
        return chosen, self - chosen

    def split(self, divisor: Sum | int) -> tuple[Sum, Sum]:
        """`(q, r)` with `self == q * divisor + r`; `q` has the terms that are plain multiples."""
        if isinstance(divisor, Sum) and not divisor.terms:
            divisor = divisor.const
        if isinstance(divisor, int):
            whole, rest = {}, {}
            for atom, coefficient in self.terms.items():
                if coefficient % divisor:
                    rest[atom] = coefficient
                else:
                    whole[atom] = coefficient // divisor
            return Sum(whole, self.const // divisor), Sum(rest, self.const % divisor)
        lead, step = max(divisor.terms.items(), key=lambda term: len(factors(term[0])))
        needed = Counter(factors(lead))
        quotient = ZERO
        for atom, coefficient in self.terms.items():
            present = Counter(factors(atom))
            if coefficient % step == 0 and present >= needed:
                quotient += monomial(tuple((present - needed).elements())) * (coefficient // step)
        return quotient, self - quotient * divisor

    def coefficient(self, var: Var) -> Sum | None:
        """What multiplies `var`, or None unless the sum is linear in it."""
        quotient, rest = self.split(Sum.of(var))
        return None if var in quotient.variables or var in rest.variables else quotient


ZERO = Sum()
ONE = Sum(None, 1)


def depends_on_data(*exprs: Expr) -> bool:
    """Whether any has a load, or a float variable, which may be a name for one."""
    nodes = (node for expr in exprs for node in walk_expr(expr))
    return any(isinstance(n, Load) or (isinstance(n, Var) and n.dtype.is_float) for n in nodes)


def factors(atom: Atom) -> tuple[Atom, ...]:
    return atom.factors if isinstance(atom, Product) else (atom,)


def monomial(atoms: tuple[Atom, ...]) -> Sum:
    if len(atoms) > 1:
        return Sum.of(Product(atoms))
    return Sum.of(atoms[0]) if atoms else ONE


def parts(atom: Atom) -> tuple[Sum, ...]:
    """The sums directly inside an atom."""
    if isinstance(atom, (Div, Mod)):
        return (atom.source, atom.divisor)
    if isinstance(atom, Apply):
        return atom.args
    return tuple(map(Sum.of, atom.factors)) if isinstance(atom, Product) else ()


def atom_reads_memory(atom: Atom) -> bool:
    if isinstance(atom, Var):
        return False
    if isinstance(atom, Opaque):
        return depends_on_data(atom.expr)
    return any(part.reads_memory for part in parts(atom))


def atom_variables(atom: Atom) -> frozenset[Var]:
    if isinstance(atom, Var):
        return frozenset((atom,))
    if isinstance(atom, (Div, Mod)):
        return atom.source.variables | atom.divisor.variables
    if isinstance(atom, Opaque):
        return frozenset(variables(atom.expr))
    return frozenset().union(*(part.variables for part in parts(atom)))
