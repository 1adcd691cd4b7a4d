"""Checking that a function on tuples is associative, has an identity, and commutes.

The laws are tried on three operands, in every case that the function can tell apart.

- Values that it compares take every order among themselves and its constants, and also the
  infinities and NaN. If it only compares and selects, the cases are exhaustive. The two zeros
  count as one value.
- Within one case, arithmetic is an analytic function, so two that agree at a random point are the
  same. They are compared as real numbers, to 60 digits: rounding is no part of a law.
- Whatever would hide a further case is refused: a comparison of computed values, or a divisor that
  terms of both signs could cancel.
"""

from __future__ import annotations

import decimal
import functools
import itertools
import math
import operator
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from looptir.ir import make, scalar, visit
from looptir.ir.analysis.combiner import operands
from looptir.ir.analysis.verdict import Refuted
from looptir.ir.dtype import BOOL, DType, Number
from looptir.ir.expr import COMPARISONS, Binary, Call, Cast, Const, Expr, Select, Var

Values = Sequence[Any]  # for each place of a tuple, an array of its value in every case
_CONTEXT = decimal.Context(prec=80, traps=[])
_TOLERANCE = Decimal("1e-60")
_STEEPEST = 100  # A smaller power of e would pass for zero.
_MOST_CASES = {False: 4_000_000, True: 100_000}  # without arithmetic, and with it
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_LOGIC = {"and": np.logical_and, "or": np.logical_or, "^": np.logical_xor}


class Undecided(Exception):
    """No list of cases would settle the laws."""


def _exp(power: Decimal) -> Decimal:
    if power.is_finite() and abs(power) > _STEEPEST:
        raise Undecided("an exponential in it is so steep that it could hide a difference")
    return power.exp()


_FUNCTIONS: dict[str, Callable[..., Decimal]] = {
    "exp": _exp,
    "exp2": lambda x: _exp(x * _CONTEXT.ln(2)),
    "log": Decimal.ln,
    "log2": lambda x: x.ln() / _CONTEXT.ln(2),
    "log1p": lambda x: (1 + x).ln(),
    "neg": operator.neg,
    "abs": abs,
    "fma": lambda a, b, c: a * b + c,
}


def is_nonnegative(expr: Expr, weights: Collection[Expr] = ()) -> bool:
    """By its form. A NaN passes."""
    match expr:
        case Const(value):
            return value >= 0
        case Call("exp" | "exp2" | "abs" | "sigmoid" | "sqrt"):
            return True
        case Binary("*", a, b) if a == b and expr.dtype.is_float:
            return True
        case Binary("max", a, b):
            return is_nonnegative(a, weights) or is_nonnegative(b, weights)
        case Binary("+" | "*" | "/" | "min", a, b) | Select(_, a, b):
            return is_nonnegative(a, weights) and is_nonnegative(b, weights)
        case Cast(dtype, value) if dtype.is_float or dtype.bits > value.dtype.bits:
            return is_nonnegative(value, weights)
    return expr in weights or expr.dtype == BOOL or expr.dtype.kind == "uint"


def _leaves(expr: Expr) -> list[Expr] | None:
    """The operands and constants that it chooses among, if it computes nothing."""
    match expr:
        case Binary("min" | "max", a, b) | Select(_, a, b):
            left, right = _leaves(a), _leaves(b)
            return None if left is None or right is None else left + right
    return [expr] if isinstance(expr, Var | Const) else [] if expr.dtype == BOOL else None


@dataclass
class Cases:
    """The cases of `results`, for terms that are the given `constants`, or else anything."""

    results: tuple[Expr, ...]
    constants: tuple[Const | None, ...]
    nonnegative: frozenset[int]  # the places whose terms are

    def __post_init__(self) -> None:
        self.sides = operands("a", self.results), operands("b", self.results)
        self.places = {var: place for side in self.sides for place, var in enumerate(side)}
        self.computed = {n for n, x in enumerate(self.results) if _leaves(x) is None}
        self.ordered: set[int] = set()
        self.weights: set[int] = set()
        self.landmarks: list[Const] = [x for x in self.constants if x is not None]
        self.is_arithmetic = False
        kept = set(self.nonnegative)
        while lost := {n for n in kept if not is_nonnegative(self.results[n], self._at(kept))}:
            kept -= lost
        self._signed = self._at(kept)
        for place, result in enumerate(self.results):
            for node in visit.walk_expr(result):
                self._note(node)
            if any(self.places.get(x) != place for x in _leaves(result) or ()):  # type: ignore[arg-type]
                self._compare(self.sides[0][place], result)

    def _at(self, places: Collection[int]) -> set[Expr]:
        return {var for var, place in self.places.items() if place in places}

    def _compare(self, *exprs: Expr) -> None:
        for expr in exprs:
            if (leaves := _leaves(expr)) is None:
                raise Undecided(f"it compares {expr}, a value that it computes")
            self.ordered.update(self.places[x] for x in leaves if isinstance(x, Var))
            self.landmarks += (x for x in leaves if isinstance(x, Const))

    def _weigh(self, expr: Expr) -> None:
        """Whether such a value is zero depends only on which of its parts are."""
        if not is_nonnegative(expr, self._signed):
            raise Undecided(
                f"terms of both signs could make {expr} zero in a part, though never in the "
                "loop; if none is negative, say so with abs"
            )
        used = visit.variables(expr)
        self.weights.update(self.places[x] for x in used if x in self._signed)
        self._compare(*(x for x in used if x not in self._signed and self._is_bare(x, expr)))

    def _is_bare(self, var: Var, expr: Expr) -> bool:
        inner = () if isinstance(expr, Call) and "exp" in expr.op else visit.operands(expr)
        return expr is var or any(self._is_bare(var, part) for part in inner)

    def _note(self, node: Expr) -> None:
        match node:
            case Var() | Const() | Select() | Call("not"):
                pass
            case Binary(op) if op in _LOGIC and node.dtype == BOOL:
                pass
            case Binary(op, a, b) if op in COMPARISONS and (b == 0 or a == 0):
                value = a if b == 0 else b
                if _leaves(value) is None or is_nonnegative(value, self._signed):
                    self._weigh(value)
                else:
                    self._compare(a, b)
            case Binary(op, a, b) if op in (*COMPARISONS, "min", "max"):
                self._compare(a, b)
            case Call("isnan" | "isinf", (value,)):
                self._compare(value)
            case _:
                self.is_arithmetic = True
                self._note_arithmetic(node)

    def _note_arithmetic(self, node: Expr) -> None:
        match node:
            case Binary("/", _, Const(divisor)) if divisor:
                pass
            case Binary("/", _, value) | Call("log" | "log2" | "log1p", (value,)):
                self._weigh(value)
            case Call("abs", (Binary("-", a, b),)):
                self._compare(a, b)
            case Call("abs", (value,)):
                self._compare(value, make.const(0, value.dtype))
            case Binary(op) | Call(op) if op in _ARITHMETIC or op in _FUNCTIONS:
                pass
            case Cast(dtype, value) if dtype.is_float and dtype.bits >= 16:
                if not value.dtype.is_float:  # Only a count is sure not to wrap.
                    self._weigh(value)
            case _:
                raise Undecided(f"it has no algebra for {node}")

    def _domain(self, place: int, side: int, start: Const, is_term: bool) -> list[Number]:
        dtype, chance = start.dtype, random.Random(3 * place + side)
        if is_term and (constant := self.constants[place]) is not None:
            return [constant.value]
        if dtype == BOOL:
            return [False, True]
        if place in self.ordered:
            count = 3 * sum(self.results[n].dtype == dtype for n in self.ordered)
            marks = [x.value for x in self.landmarks if x.dtype == dtype]
            values = _ordered_values(dtype, [*marks, *[0] * (place in self.weights)], count)
            return [x for x in values if place not in self.weights or not x < 0]
        value = 3 * place + side + 1 + (chance.random() if self.is_arithmetic else 0)
        value *= 1 if place in self.weights or not self.is_arithmetic or side != 1 else -1
        is_general = is_term and self.is_arithmetic and place not in self.weights
        return [value] if is_general else [value, start.value]

    def _operands(self, identity: Sequence[Const], terms: int) -> list[Values]:
        """Three, of which the last `terms` are terms. Each value varies along its own axis."""
        domains = [
            self._domain(place, side, start, side >= 3 - terms)
            for side in range(3)
            for place, start in enumerate(identity)
        ]
        if math.prod(map(len, domains)) > _MOST_CASES[self.is_arithmetic] or len(domains) > 32:
            raise Undecided("it compares too many values for all their orders to be listed")
        arrays = np.meshgrid(*map(self._array, domains), indexing="ij", sparse=True)
        count = len(identity)
        return [arrays[n : n + count] for n in range(0, 3 * count, count)]

    def _array(self, values: Sequence[Number]) -> Any:
        if self.is_arithmetic:
            return np.array([Decimal(value) for value in values], object)
        return np.array(values, float)

    def _value(self, expr: Expr, known: dict[Expr, Any]) -> Any:
        if expr not in known:
            parts = [self._value(part, known) for part in visit.operands(expr)]
            known[expr] = self._applied(expr, *parts)
        return known[expr]

    def _applied(self, expr: Expr, *parts: Any) -> Any:
        match expr:
            case Const(value):
                return self._array([value])
            case Select():
                return np.where(parts[0] != 0, *parts[1:])
            case Binary("min" | "max" as op):
                a, b = parts
                return np.where((a < b if op == "min" else a > b) | (a != a), a, b)
            case Binary(op) if op in _LOGIC:
                return _LOGIC[op](parts[0] != 0, parts[1] != 0)
            case Binary(op):
                return {**_ARITHMETIC, **scalar.COMPARE}[op](*parts)
            case Call("not"):
                return parts[0] == 0
            case Call("isnan"):
                return parts[0] != parts[0]
            case Call("isinf"):
                return abs(parts[0]) == math.inf
            case Call(op):
                return np.frompyfunc(_remembering(op), len(parts), 1)(*parts)
        return parts[0] * Decimal(1)  # a cast

    def _combined(self, a: Values, b: Values, results: Sequence[Expr] = ()) -> Values:
        known: dict[Expr, Any] = dict(zip(self.places, (*a, *b), strict=True))
        return [self._value(result, known) for result in results or self.results]

    def _same(self, left: Values, right: Values) -> Any:
        same = np.array(True)
        for place, (a, b) in enumerate(zip(left, right, strict=True)):
            equal = (a == b) | ((a != a) & (b != b))
            if place in self.computed:
                is_close = abs(a - b) <= _TOLERANCE
                equal = equal | is_close | ~(_is_finite(a) | _is_finite(b))
            same = same & equal
        return same

    def has_identity(self, identity: Sequence[Const]) -> bool:
        """Whether it leaves every state alone.

        It may spoil one that no terms lead to, and that is not finite, if any term would as well.
        """
        with decimal.localcontext(_CONTEXT):
            a, _, t = self._operands(identity, 1)
            e, join = [self._array([x.value]) for x in identity], self._combined
            is_finite = functools.reduce(operator.and_, map(_is_finite, a))
            matters = is_finite | self._same(a, e)
            if not self.is_arithmetic:
                matters = matters | self._same(join(e, a), a)
            is_harmless = ~matters & self._same(join(join(a, e), t), join(a, t))
            return bool((self._same(join(a, e), a) | is_harmless).all())

    def regrouping_fault(self, identity: Sequence[Const], any_part: bool = False) -> Refuted | None:
        """A state `a`, a partial result `p` and a term `t` for which `(a p) t` is not `a (p t)`.

        Without one, `a p` is what the terms of `p` make of `a`, by induction on their number.
        The identity leaves a partial result unchanged, and with `any_part` that is not asked.
        """
        with decimal.localcontext(_CONTEXT):
            a, p, t = self._operands(identity, 2 if any_part else 1)
            e, join = [self._array([x.value]) for x in identity], self._combined
            left, right = join(join(a, p), t), join(a, join(p, t))
            wrong = ~self._same(left, right) & (any_part or self._same(join(e, p), p))
            if not wrong.any():
                self._require_one_piece(a, t)
                return None
            shown = _first_case(wrong, a, p, t, left, right)
        return Refuted(
            "it is not associative: {} and {}, and then {}, give {}, but with the last two "
            "combined first they give {}".format(*shown)
        )

    def _require_one_piece(self, a: Values, b: Values) -> None:
        """A computed value that is compared at the next step has cases that were not listed.

        That does no harm if the comparison only guards against overflow, as in `logaddexp`.
        """
        if not (self.ordered & self.computed):
            return
        point = (x.reshape(-1)[:1] for x in (*a, *b))
        known: dict[Expr, Any] = dict(zip(self.places, point, strict=True))

        def settled(node: Expr) -> Expr:
            match node:
                case Select(condition, x, y):
                    return x if self._value(condition, known)[0] else y
                case Binary("min" | "max", x, y):
                    return x if (self._value(node, known) == self._value(x, known))[0] else y
                case Call("abs", (x,)):
                    return x if self._value(x, known)[0] >= 0 else make.negate(x)
            return node

        piece = [visit.rewrite_expr(result, settled) for result in self.results]
        is_finite = functools.reduce(operator.and_, map(_is_finite, (*a, *b)))
        if not (self._same(self._combined(a, b, piece), self._combined(a, b)) | ~is_finite).all():
            raise Undecided("it compares a value that an earlier step computed")

    def commutes(self, identity: Sequence[Const], results: Sequence[Expr] = ()) -> bool:
        """Whether any two terms may change places, in `results` if those are given."""
        with decimal.localcontext(_CONTEXT):
            a, s, t = self._operands(identity, 2)
            join = functools.partial(self._combined, results=results)
            return bool(self._same(join(join(a, s), t), join(join(a, t), s)).all())

    def extends(self, identity: Sequence[Const], step: Sequence[Expr]) -> bool:
        """Whether it takes in a term as `step` does, wherever that gives a number."""
        with decimal.localcontext(_CONTEXT):
            a, _, t = self._operands(identity, 1)
            theirs, mine = self._combined(a, t, step), self._combined(a, t)
            is_lost = functools.reduce(operator.or_, (x != x for x in theirs))
            return bool((self._same(theirs, mine) | is_lost).all())


@functools.cache
def _remembering(op: str) -> Callable[..., Decimal]:
    return functools.lru_cache(1024)(_FUNCTIONS[op])


def _is_finite(values: Any) -> Any:
    return abs(values) < math.inf


def _ordered_values(dtype: DType, marks: Sequence[Number], count: int) -> list[Number]:
    """The marks and the dtype's ends, with `count` values in each gap. Ordinary ones come first."""
    ends = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
    points = sorted({*ends, *(mark for mark in marks if mark == mark)})
    values = [x for gap in itertools.pairwise(points) for x in _between(*gap, count, dtype)]
    values += points
    if len(set(map(float, values))) < len(values):
        raise Undecided("its constants are too large to tell apart")
    return values + [math.nan] * dtype.is_float


def _between(low: Number, high: Number, count: int, dtype: DType) -> Iterator[Number]:
    first = max(low + 1, min(1, high - count - 1))
    chance = random.Random(0)
    for step in range(count):
        if not dtype.is_float:
            yield from [first + step] if first + step < high else []
        elif low < first and first + count <= high:
            yield first + step + chance.random()
        else:
            top = high if high < math.inf else 2 * abs(low) + 1
            bottom = low if low > -math.inf else -2 * abs(high) - 1
            yield bottom + (top - bottom) * (step + chance.random()) / count


def _first_case(wrong: Any, *tuples: Values) -> list[str]:
    shape = np.broadcast_shapes(wrong.shape, *(np.shape(x) for each in tuples for x in each))
    case = np.unravel_index(np.broadcast_to(wrong, shape).argmax(), shape)
    texts = ([f"{float(np.broadcast_to(x, shape)[case]):.4g}" for x in each] for each in tuples)
    return [each[0] if len(each) == 1 else f"({', '.join(each)})" for each in texts]
