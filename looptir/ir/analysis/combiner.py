"""A combiner: an associative function on tuples of values, with its identity."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from looptir.ir import make
from looptir.ir.dtype import DType
from looptir.ir.expr import TRUE, Binary, BinaryOp, Call, Const, Expr, Load, Select, Var
from looptir.ir.stmt import Let, Stmt, Store, seq
from looptir.ir.visit import buffers_read, substitute_expr


def identity(op: BinaryOp, dtype: DType) -> Const:
    """The value that `op` leaves every other unchanged with."""
    top = math.inf if dtype.is_float else dtype.highest
    bottom = -math.inf if dtype.is_float else dtype.lowest
    value = {"*": 1, "and": 1, "&": -1, "min": top, "max": bottom}.get(op, 0)
    return Const(dtype.convert(value), dtype)


@functools.cache
def operand(side: str, place: int, dtype: DType) -> Var:
    """Combiners share their variables, so those that are spelled alike are equal."""
    return Var(f"{side}{place}", dtype)


def operands(side: str, like: Sequence[Expr]) -> tuple[Var, ...]:
    return tuple(operand(side, place, each.dtype) for place, each in enumerate(like))


@dataclass(frozen=True)
class Combiner:
    """`results` in terms of `lhs`, the earlier operand, and `rhs`, the later.

    A partial result is `identity` combined with terms, one at a time. Partial results may be
    combined in any grouping, and in any order if it `commutes`. A bare term need not be one.
    """

    results: tuple[Expr, ...]
    identity: tuple[Const, ...]
    commutes: bool = False
    weights: frozenset[int] = frozenset()  # the places that it relies on never to be negative

    @staticmethod
    def of(op: BinaryOp, dtype: DType) -> Combiner:
        result = make.binary(op, operand("a", 0, dtype), operand("b", 0, dtype))
        return Combiner((make.cast(dtype, result),), (identity(op, dtype),), commutes=True)

    @property
    def lhs(self) -> tuple[Var, ...]:
        return operands("a", self.results)

    @property
    def rhs(self) -> tuple[Var, ...]:
        return operands("b", self.results)

    def __call__(self, lhs: Sequence[Expr], rhs: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(self._at(result, lhs, rhs) for result in self.results)

    def _at(self, expr: Expr, lhs: Sequence[Expr], rhs: Sequence[Expr]) -> Expr:
        values = dict(zip((*self.lhs, *self.rhs), (*lhs, *rhs), strict=True))
        return substitute_expr(expr, values)

    @property
    def is_operator(self) -> bool:
        """Whether it is one operator such as `+`, which gives the same bits either way round."""
        (result, *others), pair = self.results, (*self.lhs, *self.rhs)
        return not others and isinstance(result, Binary) and (result.a, result.b) == pair

    @property
    def choice(self) -> Expr | None:
        """If the result is always one operand, whole: the condition for it to be `rhs`."""
        found = changes(self.lhs, self.results)
        return found[0] if found and found[1] == self.rhs else None

    def carrying(self, start: Const) -> Combiner:
        """A choice with one more place, which goes along with the operand that is chosen."""
        assert self.choice is not None
        b, a = (operand(side, len(self.results), start.dtype) for side in "ba")
        results = (*self.results, make.select(self.choice, b, a))
        return Combiner(results, (*self.identity, start))

    def by_position(self, place: int) -> Combiner:
        """A choice that commutes, as it takes the operand with the lower `place` for the earlier.

        An associative choice ranks its operands, and keeps the first or the last of the best
        rank. So it only needs to be told which came first.
        """
        choice, a, b = self.choice, self.lhs, self.rhs
        assert choice is not None
        have_terms = (self._at(choice, self.identity, side) for side in (a, b))
        swapped = make.all_of([make.less(b[place], a[place]), *have_terms])
        takes = make.select(swapped, opposite(self._at(choice, b, a)), choice)
        return replace(self, results=choosing(takes, a, b), commutes=True)


def opposite(condition: Expr) -> Expr:
    is_negated = isinstance(condition, Call) and condition.op == "not"
    return condition.args[0] if is_negated else make.logical_not(condition)  # type: ignore[union-attr]


def choosing(condition: Expr, old: Sequence[Expr], new: Sequence[Expr]) -> tuple[Expr, ...]:
    return tuple(make.select(condition, b, a) for a, b in zip(old, new, strict=True))


def changes(old: Sequence[Expr], values: Sequence[Expr]) -> tuple[Expr, tuple[Expr, ...]] | None:
    """The inverse of `choosing`: the one condition under which values change, and to what."""
    found = []
    for kept, value in zip(old, values, strict=True):
        if isinstance(value, Select) and value.if_false == kept:
            found.append((value.condition, value.if_true))
        elif isinstance(value, Select) and value.if_true == kept:
            found.append((opposite(value.condition), value.if_false))
        else:
            found.append((TRUE, value))
    conditions, new = zip(*found, strict=True)
    return (conditions[0], new) if len(set(conditions)) == 1 else None


def assigned(elements: Sequence[Load], values: Sequence[Expr]) -> Stmt:
    """Stores that all read the old values."""
    pairs = zip(elements, values, strict=True)
    stores = [Store(x.buffer, x.indices, make.cast(x.dtype, value)) for x, value in pairs]
    earlier = {n: {store.buffer for store in stores[:n]} for n in range(1, len(stores))}
    if not any(before.intersection(buffers_read(stores[n])) for n, before in earlier.items()):
        return seq(stores)
    names = [Var(f"new_{x.buffer.name}".replace(".", "_"), x.dtype) for x in elements]
    body = seq(replace(store, value=name) for store, name in zip(stores, names, strict=True))
    for name, store in zip(names[::-1], stores[::-1], strict=True):
        body = Let(name, store.value, body)
    return body
