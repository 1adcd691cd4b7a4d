"""Between expressions and the normal form."""

from __future__ import annotations

import functools
import math
import operator
import typing
from collections.abc import Callable, Mapping

from looptir.ir import make
from looptir.ir.arith.divide import floordiv, floormod, recombine
from looptir.ir.arith.normal import (
    ONE,
    ZERO,
    Apply,
    Atom,
    Div,
    Mod,
    Opaque,
    Product,
    Sum,
    atom_variables,
)
from looptir.ir.arith.ranges import Ranges
from looptir.ir.dtype import INT32, INT64, DType
from looptir.ir.expr import Binary, BinaryOp, Call, Cast, Const, Expr, Var
from looptir.ir.memo import by_identities
from looptir.ir.visit import substitute_expr

_constant = functools.lru_cache(1024)(Sum.of)  # Each keeps its hash.


def normalize(expr: Expr, ranges: Ranges) -> Sum:
    """The exact value of an integer expression.

    An operation that can wrap stays opaque. One on symbolic sizes is assumed not to wrap.
    """
    if isinstance(expr, Const):
        return _constant(int(expr.value))
    if isinstance(expr, Var):
        return ZERO if ranges.extents.get(expr) == 1 else Sum({expr: 1})
    return _compound(expr, ranges.without_facts())


@by_identities  # Without it, compiling makes 10% more calls for a GEMM, and 13% for attention.
def _compound(expr: Expr, ranges: Ranges) -> Sum:
    value = _decompose(expr, ranges)
    if value is None or _can_wrap(value, expr.dtype, ranges):
        return Sum.of(Opaque(expr))
    return value


def _can_wrap(value: Sum, dtype: DType, ranges: Ranges) -> bool:
    low, high = ranges.interval(value)
    if dtype.kind == "int" and dtype.bits >= 32 and math.inf in (-low, high):
        return False
    return low < dtype.lowest or high > dtype.highest


def _decompose(expr: Expr, ranges: Ranges) -> Sum | None:
    if isinstance(expr, Binary):
        return _apply(expr.op, normalize(expr.a, ranges), normalize(expr.b, ranges), ranges)
    match expr:
        case Cast(_, value) if value.dtype.is_integer:
            return normalize(value, ranges)
        case Call("neg", (value,)):
            return -normalize(value, ranges)
        case Call(op, args) if op in make.TILE_ORDERS:
            return _tile_order(op, tuple(normalize(arg, ranges) for arg in args))
    return None


def _apply(op: str, a: Sum, b: Sum, ranges: Ranges) -> Sum | None:
    match op:
        case "+":
            return recombine(a + b, ranges)
        case "-":
            return recombine(a - b, ranges)
        case "*":
            return a * b
        case "min" | "max":
            return extremum(op, a, b, ranges)
        case "&" | "|" | "^" if min(ranges.interval(a)[0], ranges.interval(b)[0]) >= 0:
            return _bitwise(op, a, b)
        case "<<" | ">>" if b.constant is not None and 0 <= b.const < 63:
            return a * (1 << b.const) if op == "<<" else floordiv(a, 1 << b.const, ranges)
        case "truncdiv" | "truncmod" if ranges.interval(a)[0] >= 0:
            return _apply("//" if op == "truncdiv" else "%", a, b, ranges)
        # A divisor made of sizes is zero only where some loop around it is empty.
        case "//" | "%" if ranges.interval(b)[0] > 0 or _is_size(b, ranges):
            return (floordiv if op == "//" else floormod)(a, b, ranges)
    return None


def _tile_order(op: str, args: tuple[Sum, ...]) -> Sum:
    if op == "zigzag":
        position, count = args
        if position.terms:
            return ZERO if count == 1 else Sum.of(Apply(op, args))
        return (
            Sum.of(position.const // 2) if position.const % 2 else count - 1 - position.const // 2
        )
    position, rows, columns, _ = args
    if position == 0:
        return position
    own, other = (rows, columns) if op == "raster_row" else (columns, rows)
    if own == 1:
        return Sum()
    # A single row or column of tiles is visited in order.
    return position if other == 1 else Sum.of(Apply(op, args))


def _bitwise(op: str, a: Sum, b: Sum) -> Sum:
    if not a.terms and not b.terms:
        return Sum.of(
            {"&": operator.and_, "|": operator.or_, "^": operator.xor}[op](a.const, b.const)
        )
    if a == 0 or b == 0:
        return Sum() if op == "&" else a + b
    return Sum.of(Apply(op, (a, b)))


def _is_size(value: Sum, ranges: Ranges) -> bool:
    return bool(value.terms) and value.variables <= ranges.sizes and ranges.interval(value)[0] >= 0


def extremum(op: str, a: Sum, b: Sum, ranges: Ranges) -> Sum:
    """`min(a, b)` or `max(a, b)`."""
    ranges = ranges.without_facts()
    if ranges.proves(b - a):
        return a if op == "min" else b
    if ranges.proves(a - b):
        return b if op == "min" else a
    return Sum.of(Apply(op, (a, b)))


def substitute_sum(value: Sum, values: Mapping[Var, Sum], ranges: Ranges) -> Sum:
    """Replace variables, and simplify what that touches under `ranges`."""

    def changed(atom: Atom) -> Sum | None:
        if isinstance(atom, Var):
            return values.get(atom)
        if atom_variables(atom).isdisjoint(values):
            return Sum.of(atom)
        if isinstance(atom, Opaque):
            exprs = {var: to_expr(new, ranges) for var, new in values.items()}
            return normalize(substitute_expr(atom.expr, exprs), ranges)
        return None

    return map_atoms(value, changed, ranges) if not value.variables.isdisjoint(values) else value


def map_atoms(value: Sum, change: Callable[[Atom], Sum | None], ranges: Ranges) -> Sum:
    """Replace each atom by what `change` returns; where that is None, look inside the atom."""

    def inside(part: Sum) -> Sum:
        return map_atoms(part, change, ranges)

    def rebuilt(atom: Atom) -> Sum:
        match atom:
            case Div(source, divisor) | Mod(source, divisor):
                new_divisor = inside(divisor)
                if new_divisor == 0:
                    return Sum()
                divide = floordiv if isinstance(atom, Div) else floormod
                return divide(inside(source), new_divisor, ranges)
            case Apply("min" | "max" as op, (a, b)):
                return extremum(op, inside(a), inside(b), ranges)
            case Apply("&" | "|" | "^" as op, (a, b)):
                return _bitwise(op, inside(a), inside(b))
            case Apply(op, args):
                return _tile_order(op, tuple(map(inside, args)))
            case Product(factors):
                return math.prod((inside(Sum.of(factor)) for factor in factors), start=ONE)
        return Sum.of(atom)

    result = Sum.of(value.const)
    for atom, coefficient in value.terms.items():
        new = change(atom)
        result += (rebuilt(atom) if new is None else new) * coefficient
    return recombine(result, ranges)


def to_expr(value: Sum, ranges: Ranges, dtype: DType | None = None) -> Expr:
    """An expression that cannot wrap under `ranges`, cast to `dtype` if one is given.

    It is int32 unless an atom is wider or its bounds need 64 bits.
    """
    if not value.terms and INT32.lowest < value.const <= INT32.highest:
        return make.cast(dtype or INT32, value.const)
    ranges = ranges.without_facts()
    atoms = {a: a if isinstance(a, Var) else _atom_expr(a, ranges) for a in value.terms}
    wide = any(expr.dtype.highest > INT32.highest for expr in atoms.values())
    working = INT64 if wide or dtype == INT64 or _needs_64_bits(value, ranges) else INT32
    # Positive terms go first, so that the text does not start with a minus sign.
    terms = sorted(value.terms.items(), key=lambda term: (term[1] < 0, -abs(term[1])))
    leads_with_const = not terms or terms[0][1] < 0
    result: Expr = make.cast(working, value.const if leads_with_const else 0)
    for atom, coefficient in terms:
        term = make.cast(working, atoms[atom])
        term = term if abs(coefficient) == 1 else make.mul(term, abs(coefficient))
        result = make.add(result, term) if coefficient > 0 else make.sub(result, term)
    if value.const and not leads_with_const:
        result = make.binary("+" if value.const > 0 else "-", result, abs(value.const))
    return make.cast(dtype, result) if dtype else result


def _needs_64_bits(value: Sum, ranges: Ranges) -> bool:
    """Whether any partial sum can leave int32."""
    above = below = abs(value.const)
    for atom, coefficient in value.terms.items():
        least, most = ranges.atom_interval(atom)
        low, high = sorted((least * coefficient, most * coefficient))
        if ranges.size_limit == math.inf and math.inf in (-low, high):
            low, high = -abs(coefficient), abs(coefficient)  # Sizes are assumed not to wrap.
        elif math.inf in (-low, high):
            return True
        above += max(int(high), 0)
        below += max(-int(low), 0)
    return max(above, below) > INT32.highest and value.atom is None


def _atom_expr(atom: Atom, ranges: Ranges) -> Expr:
    match atom:
        case Var():
            return atom
        case Opaque(expr):
            return expr
        case Div(source, divisor) | Mod(source, divisor):
            op: BinaryOp = "//" if isinstance(atom, Div) else "%"
            result = make.binary(op, to_expr(source, ranges), to_expr(divisor, ranges))
        case Apply(name, (a, b)) if not atom.coordinates:
            op = typing.cast(BinaryOp, name)
            result = make.binary(op, to_expr(a, ranges), to_expr(b, ranges))
        case Apply(name, args):
            result = make.call(name, *(to_expr(arg, ranges) for arg in args))
        case Product(factors):
            working = INT64 if _needs_64_bits(Sum({atom: 1}, 1), ranges) else INT32
            start: Expr = make.cast(working, 1)
            return functools.reduce(make.mul, (_atom_expr(f, ranges) for f in factors), start)
    # A digit of a 64-bit index is small again.
    low, high = ranges.atom_interval(atom)
    small = INT32.lowest <= low and high <= INT32.highest
    return make.cast(INT32, result) if small and ranges.size_limit < math.inf else result


def simplify(expr: Expr, ranges: Ranges) -> Expr:
    """An integer expression in its simplest form, with its dtype kept."""
    return to_expr(normalize(expr, ranges), ranges, expr.dtype)
