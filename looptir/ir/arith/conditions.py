"""Conditions as facts of the form `sum >= 0`."""

from __future__ import annotations

import math
from collections.abc import Iterable

from looptir.ir import make
from looptir.ir.arith.convert import normalize, to_expr
from looptir.ir.arith.normal import Div, Mod, Sum
from looptir.ir.arith.ranges import Ranges
from looptir.ir.dtype import INT64, UINT64
from looptir.ir.expr import FALSE, TRUE, Binary, BinaryOp, Call, Expr, Var

_OPPOSITE: dict[str, BinaryOp] = {
    "<": ">=",
    "<=": ">",
    ">": "<=",
    ">=": "<",
    "==": "!=",
    "!=": "==",
}


def negated(condition: Expr) -> Expr:
    """`not condition`, pushed inwards."""
    match condition:
        case Binary(op, a, b) if op in _OPPOSITE and not a.dtype.is_float:
            return make.binary(_OPPOSITE[op], a, b)
        case Binary("and" | "or" as op, a, b):
            return make.binary("or" if op == "and" else "and", negated(a), negated(b))
        case Call("not", (inner,)):
            return inner
    return make.logical_not(condition)


def as_facts(conditions: Iterable[Expr], ranges: Ranges) -> tuple[list[Sum], list[Expr]]:
    """Facts, and the conjuncts that are none. Together they say exactly what `conditions` say."""
    facts: list[Sum] = []
    others: list[Expr] = []
    for conjunct in (part for condition in conditions for part in make.conjuncts(condition)):
        found = _facts_of(conjunct, ranges)
        if found is None:
            others.append(conjunct)
        else:
            facts += [tighten(fact, ranges) for fact in found if ranges.interval(fact)[0] < 0]
    return list(dict.fromkeys(facts)), others


def compares_indices(comparison: Binary, ranges: Ranges) -> bool:
    """Whether both sides are integers that int64, in which sums are spelled, can hold."""
    if comparison.a.dtype is not UINT64:
        return comparison.a.dtype.is_integer
    sides = (normalize(side, ranges) for side in (comparison.a, comparison.b))
    return all(ranges.interval(side)[1] <= INT64.highest for side in sides)


def _facts_of(condition: Expr, ranges: Ranges) -> list[Sum] | None:
    match condition:
        case Binary(op, a, b) if op in _OPPOSITE and compares_indices(condition, ranges):
            gap = normalize(b, ranges) - normalize(a, ranges)
            if op == "!=":
                low, high = ranges.interval(gap)
                return [gap - 1] if low >= 0 else [-gap - 1] if high <= 0 else None
            forms = {"<": [gap - 1], "<=": [gap], ">": [-gap - 1], ">=": [-gap], "==": [gap, -gap]}
            return forms[op]
        case Call("not", (inner,)) if not isinstance(opposite := negated(inner), Call):
            facts, others = as_facts([opposite], ranges)
            return None if others else facts
    return [Sum.of(-1)] if condition == FALSE else None


def tighten(fact: Sum, ranges: Ranges) -> Sum:
    """An equivalent fact with fewer terms: `i * 4 + j < 12` is `i < 3` when `j` is below 4."""
    steps = {abs(coefficient) for coefficient in fact.terms.values()}
    steps |= {math.gcd(a, b) for a in steps for b in steps} | {math.gcd(*steps)}
    for step in sorted(steps - {0, 1}, reverse=True):
        whole, rest = fact.split(step)
        low, high = ranges.interval(rest)
        if isinstance(low, int) and isinstance(high, int) and low // step == high // step:
            return tighten(whole + low // step, ranges)
    return fact


def fact_to_expr(fact: Sum, ranges: Ranges) -> Expr:
    """`fact >= 0`, written as a person would."""
    falling, rising = fact.partition(lambda atom: fact.terms[atom] < 0)
    if falling.terms:
        name = rising.atom  # One for data may hold the greatest int64, to which 1 cannot be added.
        if isinstance(name, Var) and name.dtype == INT64 and ranges.interval(rising)[0] < 0:
            return make.binary("<=", to_expr(-falling, ranges), name)
        return make.less(to_expr(-falling, ranges), to_expr(rising + 1, ranges))
    return make.binary(">=", to_expr(rising - fact.const, ranges), -fact.const)


def assume(ranges: Ranges, conditions: Iterable[Expr]) -> Ranges:
    return ranges.with_facts(as_facts(conditions, ranges)[0])


def simplify_condition(condition: Expr, ranges: Ranges) -> Expr:
    """Drop what `ranges` proves. Comparisons of floats, and of loaded values, stay as written."""
    match condition:
        case Binary("and", a, b):
            first = simplify_condition(a, ranges)
            second = simplify_condition(b, assume(ranges, [first]))
            return FALSE if second == FALSE else make.binary("and", first, second)
        case Binary("or", a, b):
            second = simplify_condition(b, ranges)
            first = simplify_condition(a, ranges)
            return TRUE if second == TRUE else make.binary("or", first, second)
        case Call("not", (inner,)):
            return make.logical_not(simplify_condition(inner, ranges))
        case Binary(op) if op in _OPPOSITE and compares_indices(condition, ranges):
            return _simplify_comparison(condition, ranges)
    return condition


def _with_low_digits_whole(value: Sum, ranges: Ranges) -> Sum:
    """Under a guard `j < 96`, `j % 96` is `j`. The normal form itself takes no notice of guards."""
    for atom, coefficient in value.terms.items():
        if isinstance(atom, Div | Mod) and ranges.proves_within(atom.source, atom.divisor):
            value += ((atom.source if isinstance(atom, Mod) else Sum()) - atom) * coefficient
    return value


def _simplify_comparison(condition: Binary, ranges: Ranges) -> Expr:
    left, right = normalize(condition.a, ranges), normalize(condition.b, ranges)
    if left.reads_memory or right.reads_memory:
        return condition
    if condition.op in ("==", "!="):
        gap = _with_low_digits_whole(left - right, ranges)
        if ranges.proves(gap - 1) or ranges.proves(-gap - 1):
            return FALSE if condition.op == "==" else TRUE
        if ranges.proves(gap) and ranges.proves(-gap):
            return TRUE if condition.op == "==" else FALSE
        return make.binary(condition.op, to_expr(left, ranges), to_expr(right, ranges))
    facts, _ = as_facts([condition], ranges)
    if all(ranges.proves(fact) for fact in facts):
        return TRUE
    return FALSE if ranges.proves(-facts[0] - 1) else fact_to_expr(facts[0], ranges)
