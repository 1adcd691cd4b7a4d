"""From what a loop does with one term to the combiner of its partial results.

Everything here only guesses. `combiner_laws.py` decides.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from looptir.ir import make, visit
from looptir.ir.analysis.combiner import (
    Combiner,
    changes,
    choosing,
    identity,
    operand,
    operands,
)
from looptir.ir.analysis.combiner_laws import Cases, Undecided, is_nonnegative
from looptir.ir.analysis.verdict import Refuted, Unknown
from looptir.ir.dtype import BOOL
from looptir.ir.expr import FALSE, TRUE, Binary, Call, Const, Expr, Load, Select, Var

Exprs = tuple[Expr, ...]
_MOST_GUESSES = 24


@dataclass(frozen=True)
class Derived:
    """The step is `state = combiner(state, terms)`. The combiner may have further places."""

    combiner: Combiner
    terms: Exprs
    reorders: bool  # whether the step itself takes its terms in any order


def derive(values: Exprs, constants: Mapping[Var, Expr]) -> Derived | Refuted | Unknown:
    """`values` are the new state, in terms of the old, which is `operands("a", values)`.

    A name among `constants` may be a term, which a bare literal is not taken for.
    """
    failures: list[Refuted | Unknown] = []
    values, forced = _without_forcing(_as_one_choice(values))
    for step, results, named in itertools.islice(_guesses(values, constants), _MOST_GUESSES):
        terms = tuple(visit.substitute_expr(term, constants) for term in named)
        fixed = tuple(term if isinstance(term, Const) else None for term in terms)
        signed = frozenset(n for n, term in enumerate(terms) if is_nonnegative(term))
        found = _checked(step, results, fixed, signed, forced != FALSE)
        if not isinstance(found, Refuted | Unknown):
            flags = (TRUE, visit.substitute_expr(forced, constants))
            return Derived(found[0], (*terms, *flags)[: len(found[0].results)], found[1])
        failures.append(found)
    why = "it is not written as a function of its state and of a term with a value for each place"
    return next(iter(failures), Unknown(why))


def _as_one_choice(values: Exprs) -> Exprs:
    """An index may break a tie that its value ignores, as either of two equal values will do."""
    state = operands("a", values)
    for value in values:
        match value:
            case Select(Binary("or", wins, Binary("and", Binary("==", old, term), _)) as keeps):
                if old in state and values[state.index(old)] == Select(wins, old, term):
                    place = state.index(old)
                    return (*values[:place], Select(keeps, old, term), *values[place + 1 :])
    return values


def _without_forcing(values: Exprs) -> tuple[Exprs, Expr]:
    """A choice without the flag from other data that makes it take a term; and that flag."""
    state = operands("a", values)
    match changes(state, values):
        case (Binary("or", Load() as flag, takes), arms) if flag not in visit.loads(*arms):
            if visit.variables(flag, *arms).isdisjoint(state):
                return choosing(takes, state, arms), flag
    return values, FALSE


def _guesses(values: Exprs, constants: Mapping[Var, Expr]) -> Iterator[tuple[Exprs, Exprs, Exprs]]:
    """The step and a combiner, both as functions of two operands, and the term."""
    state, rhs = operands("a", values), operands("b", values)

    def over(exprs: Exprs, terms: Sequence[Expr | None]) -> Exprs | None:
        pairs = zip(terms, rhs, strict=True)
        names: dict[Expr, Var] = {x: var for x, var in pairs if x and not isinstance(x, Const)}
        found = tuple(visit.substitute_expr(_replaced(x, names), constants) for x in exprs)
        is_closed = not visit.loads(*found) and visit.variables(*found) <= {*state, *rhs}
        return found if is_closed else None

    if (change := changes(state, values)) and not visit.variables(*change[1]) & set(state):
        yield from _choices(*change, state, over)
        return
    options = [_term_options(value, state) for value in values]
    for chosen in itertools.islice(itertools.product(*([*x, None] for x in options)), 4096):
        if len(set(chosen) - {None}) + chosen.count(None) < len(chosen):
            continue
        if (step := over(values, chosen)) is None:
            continue
        ones = tuple(x or make.const(1, b.dtype) for x, b in zip(chosen, rhs, strict=True))
        weighted = map(_weighted, step, state, rhs)
        pairs = zip(step, weighted, chosen, strict=True)
        if None not in (results := tuple(new if x is None else old for old, new, x in pairs)):
            yield step, results, ones  # type: ignore[misc]
        if chosen.count(None) == len(chosen) - 1:
            yield from ((step, *guess) for guess in _moments(chosen, state, rhs))


def _choices(
    takes: Expr, arms: Exprs, state: Exprs, over: Callable[..., Exprs | None]
) -> Iterator[tuple[Exprs, Exprs, Exprs]]:
    """The state becomes `arms` where `takes` holds. Equal arms stand for a compared place first."""
    compared = {x for a, x in zip(state, arms, strict=True) if a in visit.variables(takes)}
    used = visit.variables(takes)
    terms = [
        x if a in used or x not in compared else None for a, x in zip(state, arms, strict=True)
    ]
    if found := over((takes,), terms):
        step = choosing(found[0], state, operands("b", state))
        yield step, step, arms


def _replaced(expr: Expr, names: Mapping[Expr, Var]) -> Expr:
    if expr in names:
        return names[expr]
    return visit.with_operands(expr, [_replaced(part, names) for part in visit.operands(expr)])


def _term_options(value: Expr, state: Exprs) -> list[Expr]:
    """The largest parts of `value` that do not depend on the state, and then their loads."""

    def parts(expr: Expr) -> Iterator[Expr]:
        if visit.variables(expr).isdisjoint(state):
            yield expr
        else:
            yield from (x for part in visit.operands(expr) for x in parts(part))

    found = dict.fromkeys([*parts(value), *visit.loads(value)])
    return [x for x in found if x.dtype == value.dtype and not isinstance(x, Const)]


def _weighted(result: Expr, old: Var, weight: Var) -> Expr | None:
    """`old * s + p` takes in a term of 1, and so `old * s + p * weight` may take in any."""
    if not isinstance(result, Binary) or result.op != "+":
        return None
    sides = (x if old in visit.variables(x) else make.mul(x, weight) for x in (result.a, result.b))
    return make.add(*sides)


def _moments(chosen: Sequence[Expr | None], a: Exprs, b: Exprs) -> Iterator[tuple[Exprs, Exprs]]:
    """Chan's merge of a count, a mean and perhaps a sum of squared deviations."""
    mean, x = next((place, x) for place, x in enumerate(chosen) if x is not None)
    others = [place for place in range(len(a)) if place != mean]
    if not x.dtype.is_float or len(others) not in (1, 2):
        return
    for count, *squares in itertools.permutations(others):
        total, gap = make.add(a[count], b[count]), make.sub(b[mean], a[mean])
        share = make.binary("/", make.cast(x.dtype, b[count]), make.cast(x.dtype, total))
        places = {count: (total, 1), mean: (make.add(a[mean], make.mul(gap, share)), x)}
        for place in squares:
            spread = make.mul(make.mul(gap, make.cast(x.dtype, a[count])), make.mul(gap, share))
            places[place] = make.add(make.add(a[place], b[place]), spread), 0
        results, terms = (
            tuple(make.cast(old.dtype, places[place][n]) for place, old in enumerate(a))
            for n in (0, 1)
        )
        yield results, terms


@functools.lru_cache(256)
def _checked(
    step: Exprs,
    results: Exprs,
    constants: tuple[Const | None, ...],
    signed: frozenset[int],
    is_forced: bool,
) -> tuple[Combiner, bool] | Refuted | Unknown:
    """The combiner, and whether `step` commutes."""
    try:
        own, plain = (Cases(x, constants, signed) for x in (step, results))
        fault = None
        for variant, start in _variants(plain):
            flags = (TRUE, None if is_forced else FALSE)[: len(variant) - len(results)]
            if is_forced and len(flags) < 2:
                continue
            cases = Cases(variant, constants + flags, signed)
            if not cases.has_identity(start):
                continue
            if cases.is_arithmetic and not (_covers(cases, own) and cases.extends(start, step)):
                continue
            if found := cases.regrouping_fault(start):
                fault = fault or found
                continue
            commutes = cases.commutes(start)
            reorders = commutes and not flags and (variant == step or cases.commutes(start, step))
            return Combiner(variant, start, commutes, frozenset(cases.weights)), reorders
        if not fault and step == results:
            fault = plain.regrouping_fault(next(_identities(plain)), any_part=True)
        return fault or Unknown("no value was found that leaves every state unchanged")
    except Undecided as why:
        return Unknown(str(why))


def _covers(cases: Cases, other: Cases) -> bool:
    """Whether the cases of one function include all that the other tells apart."""
    is_marked = set(other.landmarks) <= set(cases.landmarks)
    return is_marked and other.ordered <= cases.ordered and other.weights <= cases.weights


def _identities(cases: Cases) -> Iterator[tuple[Const, ...]]:
    def options(place: int, like: Expr) -> list[Const]:
        dtype = like.dtype
        if dtype == BOOL:
            return [FALSE, TRUE]
        if place in cases.ordered and place not in cases.weights:
            ends = [identity("max", dtype), identity("min", dtype)]
            return ends + [Const(math.nan, dtype)] * (dtype.is_float and not cases.is_arithmetic)
        is_factor = cases.is_arithmetic and place not in cases.weights
        return [make.const(value, dtype) for value in (0, 1)[: 1 + is_factor]]

    return itertools.product(*itertools.starmap(options, enumerate(cases.results)))


def _variants(cases: Cases) -> Iterator[tuple[Exprs, tuple[Const, ...]]]:
    """The function itself, and then those that add what it lacks to combine partial results."""
    results, (a, b) = cases.results, cases.sides
    yield from ((results, start) for start in _identities(cases))
    for start in _identities(cases) if cases.is_arithmetic else ():
        # Two parts with no term would give 0 / 0, or exp(inf - inf).
        for key in sorted(cases.weights | cases.ordered):
            empty = make.all_of(make.equal(side[key], start[key]) for side in (a, b))
            guarded = (
                make.select(empty, make.add(x, y), result) if _is_partial(result) else result
                for x, y, result in zip(a, b, results, strict=True)
            )
            yield tuple(guarded), start
    if (takes := Combiner(results, ()).choice) is None:
        return
    # One flag says that a part has taken a term. Another says that it holds one which is taken
    # whatever came before, as a NaN is by `select(a >= b, a, b)`.
    had, has = (operand(side, len(results), BOOL) for side in "ab")
    flagged = choosing(make.binary("and", has, takes), (*a, had), (*b, has))
    yield from ((flagged, (*start, FALSE)) for start in _identities(cases))
    was, now = (operand(side, len(results) + 1, BOOL) for side in "ab")
    chosen = choosing(make.all_of([has, make.binary("or", now, takes)]), (*a, had), (*b, has))
    for start, best in itertools.permutations(_identities(cases), 2):
        restarts = visit.substitute_expr(takes, dict(zip(a, best, strict=True)))
        seen = make.binary("or", was, make.all_of([has, make.binary("or", now, restarts)]))
        yield (*chosen, seen), (*start, FALSE, FALSE)


def _is_partial(expr: Expr) -> bool:
    nodes = (x for x in visit.walk_expr(expr) if isinstance(x, Binary | Call))
    return any(node.op in ("/", "exp", "exp2", "log", "log2", "log1p") for node in nodes)
