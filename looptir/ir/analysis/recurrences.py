"""Associative recurrences that need more than their state to be regrouped.

`h = a * h + b` needs the product of the `a`, and one that restarts needs to know whether it has.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from looptir.ir import make, visit
from looptir.ir.analysis.combiner import Combiner, assigned, changes, choosing, operand, operands
from looptir.ir.analysis.reducers import Reducer, block_reducers, linked_groups, new_values
from looptir.ir.analysis.verdict import Refuted, Unknown
from looptir.ir.dtype import BOOL
from looptir.ir.expr import FALSE, TRUE, Binary, Call, Expr, Load, Select
from looptir.ir.stmt import Block

Exprs = tuple[Expr, ...]
Line = tuple[Expr | None, Expr | None]  # a slope and an offset; None for one that is absent


def recurrences(block: Block) -> tuple[Reducer, ...] | Refuted | Unknown:
    """`block_reducers`, of which a combiner may also be linear or restart."""
    plain = block_reducers(block)
    if isinstance(plain, tuple) or not (values := new_values(block)):
        return plain
    found = [_recurrence(block, x, tuple(values[e] for e in x)) for x in linked_groups(values)]
    return tuple(filter(None, found)) if all(found) else plain


def _recurrence(block: Block, state: tuple[Load, ...], new: Exprs) -> Reducer | None:
    def is_free(*exprs: Expr) -> bool:
        return not any(load in state for load in visit.loads(*exprs))

    zeros = tuple(make.cast(x.dtype, 0) for x in state)
    if new == state or is_free(*new):
        kept = Reducer(state, Combiner(operands("a", state), zeros), zeros, FALSE)  # type: ignore[arg-type]
        return kept if new == state else _restarting(kept, TRUE, new)
    plain = block_reducers(replace(block, body=assigned(state, new), init=None))
    if isinstance(plain, tuple) and len(plain) == 1:
        return plain[0]
    if (change := changes(state, new)) and change[0] != TRUE and is_free(change[0]):
        inner = _recurrence(block, state, change[1])
        return inner and replace(inner, condition=make.all_of([change[0], inner.condition]))
    for test in dict.fromkeys(x for value in new for x in _tests(value) if is_free(x)):
        sides = [tuple(_given(value, test, truth) for value in new) for truth in (True, False)]
        for flag, (fresh, rest) in ((test, sides), (make.logical_not(test), sides[::-1])):
            if is_free(*fresh):
                inner = _recurrence(block, state, rest)
                return inner and _restarting(inner, flag, fresh)
    return _linear(state[0], new[0]) if len(state) == 1 else None


def _tests(expr: Expr) -> Iterator[Expr]:
    """The conditions of the choices that are always evaluated."""
    if isinstance(expr, Select):
        yield expr.condition
    elif not isinstance(expr, Load):
        is_lazy = isinstance(expr, Binary) and expr.op in ("and", "or")
        for part in visit.operands(expr)[: 1 if is_lazy else None]:
            yield from _tests(part)


def _given(expr: Expr, test: Expr, truth: bool) -> Expr:
    if isinstance(expr, Select) and expr.condition == test:
        return _given(expr.if_true if truth else expr.if_false, test, truth)
    return visit.with_operands(expr, [_given(part, test, truth) for part in visit.operands(expr)])


def _restarting(inner: Reducer, flag: Expr, fresh: Sequence[Expr]) -> Reducer:
    """Where `flag` holds, the state becomes `fresh`. A part that has restarted hides all before."""
    combiner = inner.combiner
    had, has = (operand(side, len(combiner.results), BOOL) for side in "ab")
    results = (*choosing(has, combiner.results, combiner.rhs), make.binary("or", had, has))
    terms = choosing(flag, inner.terms, (*fresh, *combiner.identity[len(fresh) :]))
    return Reducer(
        inner.elements,
        Combiner(results, (*combiner.identity, FALSE), weights=combiner.weights),
        (*terms, flag),
        TRUE if inner.condition == TRUE else make.binary("or", flag, inner.condition),
        reorders=False,
    )


def _linear(state: Load, new: Expr) -> Reducer | None:
    dtype = state.dtype
    if dtype == BOOL or not (line := _line(new, state)) or line[0] is None:
        return None
    zero, one = make.const(0, dtype), make.const(1, dtype)
    (h, slope), (offset, factor) = (operands(side, (zero, one)) for side in "ab")
    results = make.add(_scaled(h, factor), offset), make.mul(slope, factor)
    return Reducer(
        (state,), Combiner(results, (zero, one)), (line[1] or zero, line[0]), TRUE, False
    )


def _scaled(state: Expr, slope: Expr) -> Expr:
    """A product of many slopes may round to 0 or infinity, where none of them made a NaN."""
    product = make.mul(state, slope)
    if not state.dtype.is_float:
        return product
    pairs = ((state, slope), (slope, state))
    vanished, grown = (make.all_of([make.call("isinf", a), make.equal(b, 0)]) for a, b in pairs)
    kept = make.mul(state, make.call("copysign", make.const(1, state.dtype), slope))
    return make.select(make.binary("or", vanished, grown), kept, product)


def _line(expr: Expr, state: Load) -> Line | None:
    """`expr` as `slope * state + offset`. No slope of 0 is made up, as `0 * inf` is not 0."""
    if state not in visit.loads(expr):
        return None, expr
    if expr == state:
        return make.const(1, state.dtype), None
    lines = [_line(part, state) for part in visit.operands(expr)]
    match expr, lines:
        case Select(_, _, Binary("*", a, b) as product), _ if expr == _scaled(a, b):
            return _line(product, state)
        case Call("fma", (a, b, c)), _:
            return _line(make.add(make.mul(a, b), c), state)
        case Call("neg"), [(slope, offset)]:
            return slope and make.negate(slope), offset and make.negate(offset)
        case Binary("-", a, b), _:
            return _line(make.add(a, make.negate(b)), state)
        case Binary("+"), [(s, o), (t, p)]:
            return make.add(s, t) if s and t else s or t, make.add(o, p) if o and p else o or p
        case Binary("*", a, b), [(None, _), _]:
            return _line(make.mul(b, a), state)
        case Binary("*" | "/" as op, _, b), [(slope, offset), (None, _)]:
            return slope and make.binary(op, slope, b), offset and make.binary(op, offset, b)
        case Select(test), [(None, _), (s, o), (t, p)] if s and t:
            zero = make.const(0, state.dtype)
            return make.select(test, s, t), make.select(test, o or zero, p or zero)
    return None
