"""The iterations of a loop in which a condition on indices is false for the whole tile."""

from __future__ import annotations

from collections.abc import Collection

from looptir.ir import make, visit
from looptir.ir.arith import Ranges, Sum, as_facts, atom_variables, floordiv, negated
from looptir.ir.arith.conditions import tighten
from looptir.ir.arith.convert import extremum
from looptir.ir.arith.normal import Apply, Atom, Div, Mod
from looptir.ir.expr import COMPARISONS, Binary, Buffer, Call, Expr, Var

# The iterations in which all of these facts are `>= 0`. Each is linear in the loop's variable.
Cut = tuple[Sum, ...]
_MOST_CUTS = 16  # of one condition; each `or` multiplies them


class Masks:
    """`tile` are the variables that a cut may not mention, and `written` the buffers."""

    def __init__(self, var: Var, tile: Collection[Var], written: Collection[Buffer]) -> None:
        self._var, self._tile, self._written = var, tile, written
        self._known: dict[tuple[Expr, Ranges], list[Cut]] = {}

    def cuts(self, condition: Expr, ranges: Ranges) -> list[Cut]:
        """In each of these, `condition` is false throughout the tile."""
        if (key := (condition, ranges)) not in self._known:
            self._known[key] = self._of_condition(condition, ranges)
        return self._known[key]

    def _of_condition(self, condition: Expr, ranges: Ranges) -> list[Cut]:
        match condition:
            case Binary("and", a, b):
                return self.cuts(a, ranges) + self.cuts(b, ranges)
            case Binary("or", a, b):
                return _both(self.cuts(a, ranges), self.cuts(b, ranges))
            case Call("not", (inner,)) if not isinstance(opposite := negated(inner), Call):
                return self.cuts(opposite, ranges)
            case Binary("!=", a, b) if a.dtype.is_integer:
                return _both(self.cuts(make.less(a, b), ranges), self.cuts(make.less(b, a), ranges))
            case Binary(op, a, _) if op in COMPARISONS and a.dtype.is_integer:
                if not any(load.buffer in self._written for load in visit.loads(condition)):
                    facts, _ = as_facts([visit.rewrite_expr(condition, _without_abs)], ranges)
                    return [cut for fact in facts for cut in self._of_fact(fact, ranges)]
        return []

    def _of_fact(self, fact: Sum, ranges: Ranges) -> list[Cut]:
        for atom, coefficient in fact.terms.items():
            moves = self._var in atom_variables(atom)
            if moves and isinstance(atom, Apply) and atom.op in ("min", "max"):
                sides = (fact + (arg - atom) * coefficient for arg in atom.args)
                first, second = (self._of_fact(side, ranges) for side in sides)
                needs_both = (atom.op == "min") == (coefficient > 0)
                return first + second if needs_both else _both(first, second)
        most = self._highest(fact, ranges)
        linear = None if most is None else self._solved(-most - 1, ranges)
        return [] if linear is None else [(tighten(linear, ranges),)]

    def _highest(self, value: Sum, ranges: Ranges) -> Sum | None:
        """An upper bound over the tile, in which the loop is at most divided by constants."""
        total = Sum.of(value.const)
        for atom, coefficient in value.terms.items():
            if (end := self._end(atom, 1 if coefficient > 0 else -1, ranges)) is None:
                return None
            total += end * coefficient
        return total

    def _end(self, atom: Atom, sign: int, ranges: Ranges) -> Sum | None:
        """The atom's upper bound if `sign` is 1, and its lower bound if it is -1."""

        def end(value: Sum) -> Sum | None:
            bound = self._highest(value * sign, ranges)
            return None if bound is None else bound * sign

        mentioned = atom_variables(atom)
        if atom is self._var or mentioned.isdisjoint([self._var, *self._tile]):
            return Sum.of(atom)
        match atom:
            case Var() if atom in ranges.extents and sign > 0:
                return end(ranges.extents[atom] - 1)
            case Mod(_, divisor) if sign > 0:
                return end(divisor - 1)
            case Div(source, divisor) if not divisor.terms and (inner := end(source)) is not None:
                return floordiv(inner, divisor, ranges)
            case Apply("min" | "max" as op, (a, b)) if self._var not in mentioned:
                if (first := end(a)) is not None and (second := end(b)) is not None:
                    return extremum(op, first, second, ranges)
        bound = ranges.atom_interval(atom)[sign > 0]
        return Sum.of(bound) if isinstance(bound, int) else None

    def _solved(self, fact: Sum, ranges: Ranges) -> Sum | None:
        """The same fact, with the loop's variable taken out of the divisions around it."""
        moving, rest = fact.partition(lambda atom: self._var in atom_variables(atom))
        match list(moving.terms.items()):
            case [] | [(Var(), _)]:
                return fact
            case [(Div(source, divisor), coefficient)]:
                limit = floordiv(rest, abs(coefficient), ranges) * divisor
                undivided = source + limit if coefficient > 0 else limit + divisor - 1 - source
                return self._solved(undivided, ranges)
        return None


def _both(first: list[Cut], second: list[Cut]) -> list[Cut]:
    return [tuple(dict.fromkeys(a + b)) for a in first for b in second][:_MOST_CUTS]


def _without_abs(expr: Expr) -> Expr:
    if isinstance(expr, Call) and expr.op == "abs" and expr.dtype.kind == "int":
        return make.binary("max", expr.args[0], make.negate(expr.args[0]))
    return expr
