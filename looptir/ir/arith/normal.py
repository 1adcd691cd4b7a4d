"""The normal form of index arithmetic: a constant plus multiples of atoms, over exact integers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from looptir.ir.expr import Expr, Load, Var
from looptir.ir.visit import variables, walk_expr


@dataclass(frozen=True, slots=True)
class Div:
    """`source // divisor`, for a positive divisor."""

    source: Sum
    divisor: Sum


@dataclass(frozen=True, slots=True)
class Mod:
    """`source % divisor`, for a positive divisor."""

    source: Sum
    divisor: Sum


@dataclass(frozen=True, slots=True)
class Apply:
    """Known only by its bounds: `min`, `max`, a raster coordinate, bitwise logic on naturals."""

    op: str
    args: tuple[Sum, ...]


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

    def __init__(self, terms: Mapping[Atom, int] | None = None, const: int = 0) -> None:
        self.terms: dict[Atom, int] = {a: c for a, c in terms.items() if c} if terms else {}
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
        return self._plus(Sum.of(other), 1)

    def _plus(self, other: Sum, sign: int) -> Sum:
        result = Sum(None, self.const + sign * other.const)
        terms = result.terms = self.terms.copy()  # A copy keeps the atoms' hashes.
        for atom, coefficient in other.terms.items():
            if total := terms.get(atom, 0) + sign * coefficient:
                terms[atom] = total
            else:
                del terms[atom]
        return result

    __radd__ = __add__

    def __neg__(self) -> Sum:
        return self * -1

    def __sub__(self, other: Sum | Atom | int) -> Sum:
        return self._plus(Sum.of(other), -1)

    def __rsub__(self, other: int) -> Sum:
        return -self + other

    def __mul__(self, other: Sum | Atom | int) -> Sum:
        if isinstance(other, int):
            if other == 1:
                return self
            return Sum({atom: c * other for atom, c in self.terms.items()}, self.const * other)
        other = Sum.of(other)
        if not other.terms:
            return self * other.const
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
        return any(isinstance(a, Opaque) and depends_on_data(a.expr) for a in self.all_atoms())

    def all_atoms(self) -> Iterator[Atom]:
        """Its atoms at any depth, outer ones first."""
        for atom in self.terms:
            yield atom
            for part in parts(atom):
                yield from part.all_atoms()

    def partition(self, wanted: Callable[[Atom], object]) -> tuple[Sum, Sum]:
        """The wanted terms, and the others with the constant."""
        chosen = Sum({atom: c for atom, c in self.terms.items() if wanted(atom)})
        return chosen, self - chosen

    def split(self, divisor: Sum | int) -> tuple[Sum, Sum]:
        """`(q, r)` with `self == q * divisor + r`; `q` has the terms that are plain multiples."""
        divisor = Sum.of(divisor)
        if not divisor.terms:
            step = divisor.const
            whole = {atom: c // step for atom, c in self.terms.items() if c % step == 0}
            rest = {atom: c for atom, c in self.terms.items() if c % step}
            return Sum(whole, self.const // step), Sum(rest, self.const % step)
        lead, step = max(divisor.terms.items(), key=lambda term: len(factors(term[0])))
        needed = Counter(factors(lead))
        quotient = ZERO
        for atom, coefficient in self.terms.items():
            held = Counter(factors(atom))
            if coefficient % step == 0 and held >= needed:
                quotient += monomial(tuple((held - needed).elements())) * (coefficient // step)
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
    match atom:
        case Div(source, divisor) | Mod(source, divisor):
            return (source, divisor)
        case Apply(_, args):
            return args
        case Product(atoms):
            return tuple(map(Sum.of, atoms))
        case _:
            return ()


def atom_variables(atom: Atom) -> frozenset[Var]:
    if isinstance(atom, Var):
        return frozenset((atom,))
    if isinstance(atom, Opaque):
        return frozenset(variables(atom.expr))
    return frozenset().union(*(part.variables for part in parts(atom)))
