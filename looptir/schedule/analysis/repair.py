"""The algebra that lets a sum begin before a reduction that its terms depend on has ended.

A term `g(r, c)` is separated into `u(r) * w(c)`. The factor `u` waits until after the loop. Where
`r` is there to keep `w` in range, as in `exp(x - max(x))`, its running value stands in for it, and
a repair rescales the sum each time that value changes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NoReturn, Protocol

from looptir.ir import make, scalar, visit
from looptir.ir.analysis.gemm import unwidened
from looptir.ir.analysis.reducers import identity
from looptir.ir.arith.normal import depends_on_data
from looptir.ir.dtype import FLOAT16, FLOAT64, DType
from looptir.ir.expr import Binary, BinaryOp, Buffer, Call, Cast, Const, Expr, Load, Select, Var
from looptir.ir.stmt import Block
from looptir.schedule.analysis.locate import Refusal

Known = tuple[Expr, ...]  # the conditions of the selects around an expression
Change = Callable[[Expr], Expr]
Definitions = Mapping[Buffer, Callable[[visit.Indices], Expr]]
Polynomial = dict[tuple[Expr, ...], float]  # the coefficient of each product
_ROUNDING = 1e-7
UNFUSED = "leave this reduction in a loop of its own"


@dataclass(frozen=True)
class Running:
    """The reduction under the loop, in terms of the sum's axes."""

    op: BinaryOp
    value: Load
    operand: Expr
    merged: Collection[Buffer]  # if it is a part's maximum, the maxima over all parts
    masks: Collection[Expr]  # its operand is the identity wherever one of these is false


@dataclass(frozen=True)
class Separated:
    term: Expr  # what is summed under the loop
    peak: float  # a bound on its magnitude
    finish: tuple[Change, ...] = ()  # what is done to the sum afterwards, in this order
    # Each running value that the term reads, and from its old and new values a factor for the sum.
    repairs: tuple[tuple[Load, Callable[[Expr, Expr], Expr]], ...] = ()
    masks: Collection[Expr] = ()  # the term is zero, and safe to compute, where one is false


class Blocks(Protocol):
    """What gives parts of a term blocks of their own under the loop."""

    def cached(self, load: Load, term: Expr, is_guarded: bool) -> Expr:
        """What to read for a stage's load, given its term and whether a select guards it."""

    def exponential(self, term: Expr, stage: Load | None, is_guarded: bool) -> Expr:
        """The same for an exponential, which need not have been a stage."""

    def shift(self, is_stale: Change) -> Load:
        """A value that catches up with the running one when it is stale, given their difference."""


def inlined(expr: Expr, stages: Definitions, wanted: Callable[[Load], bool]) -> Expr:
    def value(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer in stages and wanted(node):
            return inlined(stages[node.buffer](node.indices), stages, wanted)
        return node

    return visit.rewrite_expr(expr, value)


@dataclass(frozen=True)
class Separator:
    block: Block
    reduce_axes: Collection[Var]
    dtype: DType  # of the accumulator. The error of a narrower repair would add up.
    late: Collection[Buffer]  # not final until the loop has ended
    running: Running | None
    stages: Definitions  # of the elementwise blocks between the loop and the sum
    blocks: Blocks
    headroom: float  # how large an exponential may grow before its shift follows the maximum

    def refuse(self, why: str, instead: str = UNFUSED) -> NoReturn:
        raise Refusal(self.block, f'"{self.block.name}" has no repair: {why}', instead)

    def varies(self, expr: Expr) -> bool:
        return not visit.variables(expr).isdisjoint(self.reduce_axes)

    def opened(self, expr: Expr) -> Expr:
        return inlined(expr, self.stages, self.varies)

    def is_late(self, expr: Expr) -> bool:
        return any(load.buffer in self.late for load in visit.loads(self.opened(expr)))

    def _is_factor(self, expr: Expr) -> bool:
        return not self.varies(expr) and self.is_late(expr)

    def separate(self, expr: Expr, known: Known = (), stage: Load | None = None) -> Separated:
        if not self.is_late(expr):
            return Separated(term := self.opened(expr), _peak(term))
        if not expr.dtype.is_float or expr.dtype.bits < 16:
            self.refuse(f"{expr} is rounded to {expr.dtype}, and no scale may move across that")
        if not self.varies(expr):
            return Separated(make.const(1, expr.dtype), 1, (_applied("*", expr),))
        match expr:
            case Load(buffer, indices) if buffer in self.stages:
                inner = self.separate(self.stages[buffer](indices), known, expr)
                return replace(inner, term=self.blocks.cached(expr, inner.term, bool(known)))
            case Load(buffer) if buffer in self.late:
                why = f"{buffer.name} is written after the loop, and not by one elementwise block"
                self.refuse(why, "give each value its own buffer, and reduce nothing in between")
            case Cast(dtype, value):
                inner = self.separate(value, known)
                if unwidened(inner.term).dtype == dtype:
                    return replace(inner, term=unwidened(inner.term))
                cast = replace(inner, term=make.cast(dtype, inner.term))
                return self._in_range(cast) if value.dtype == FLOAT64 or dtype == FLOAT16 else cast
            case Call("neg", (value,)):
                inner = self.separate(value, known)
                return replace(inner, term=make.negate(inner.term))
            case Call("pow", (base, Const(2))):
                return self.separate(make.mul(base, base), known)
            case Call("exp" | "exp2"):
                return self._exponential(expr, known, stage)
            case Binary("*" | "/" as op, a, b) if self._is_factor(b):
                return self._scaled(a, op, b, known)
            case Binary("*", a, b) if self._is_factor(a):
                return self._scaled(b, "*", a, known)
            case Binary("*" | "/" as op, a, b) if op == "*" or not self.is_late(b):
                return self._product(op, self.separate(a, known), self.separate(b, known))
            case Select(condition, a, Const(0)):
                return self._masked(condition, a, known)
            case Select(condition, Const(0), b):
                return self._masked(make.logical_not(condition), b, known)
        self.refuse(f"{expr} is no product of what is known under the loop and what is known after")

    def _scaled(self, value: Expr, op: BinaryOp, factor: Expr, known: Known) -> Separated:
        """`x / max(abs(x))` keeps its terms in range, so the running maximum divides them."""
        running, magnitude = self.running, make.call("abs", unwidened(self.opened(value)))
        is_peak = running and running.op == "max" and _is_bounded(magnitude, running, known)
        if not running or not is_peak or self.is_late(value):
            inner = self.separate(value, known)
            return replace(inner, finish=(*inner.finish, _applied(op, factor)))
        peak = make.cast(value.dtype, running.value)

        def repair(old: Expr, new: Expr) -> Expr:
            return make.select(make.less(0, old), make.binary("/", self._wide(old), new), 1)

        term = make.binary("/", self.opened(value), make.select(make.less(0, peak), peak, 1))
        finish = _applied("*", make.binary(op, self._wide(peak), factor))
        return Separated(term, 1, (finish,), ((running.value, repair),))

    def _wide(self, expr: Expr) -> Expr:
        """Its arithmetic in the accumulator's type, unless its own is wider."""
        if isinstance(expr, Binary | Cast) and visit.operands(expr)[0].dtype.is_float:
            parts = [self._wide(part) for part in visit.operands(expr)]
            return make.binary(expr.op, *parts) if isinstance(expr, Binary) else parts[0]
        return make.cast(make.common_dtype(expr.dtype, self.dtype), expr)

    def _product(self, op: BinaryOp, a: Separated, b: Separated) -> Separated:
        if a.finish and b.finish and not (a.repairs or b.repairs):
            why = f"without their late factors, {a.term} times {b.term} could overflow"
            self.refuse(why, "apply the factors after the sum")
        divisor = abs(b.term.value) if isinstance(b.term, Const) else 0
        peak = a.peak * b.peak if op == "*" else a.peak / divisor if divisor else math.inf
        term = make.binary(op, a.term, b.term)
        both = Separated(term, peak, a.finish + b.finish, a.repairs + b.repairs)
        return self._in_range(both) if term.dtype == FLOAT16 else both

    def _in_range(self, result: Separated) -> Separated:
        """Only the running value can take over from a factor that kept a narrow type in range."""
        if not (result.repairs and result.peak <= result.term.dtype.highest):
            why = f"without its late factor, {result.term} may leave the range of its type"
            self.refuse(why, "use bfloat16 or float32 there, or apply the factor after the sum")
        return result

    def _masked(self, condition: Expr, value: Expr, known: Known) -> Separated:
        """A sum of no terms stays zero, even where the factor that they shared is infinite."""
        if not self.is_late(condition):
            condition = self.opened(condition)
            inner = self.separate(value, (*known, *make.conjuncts(condition)))
            if (running := self.running) and set(make.conjuncts(condition)) <= set(inner.masks):
                has_terms = make.binary(
                    "!=", running.value, identity(running.op, running.value.dtype)
                )
                return replace(inner, finish=_where(lambda _: has_terms, inner.finish))
            masked = _where(lambda total: make.binary("!=", total, 0), inner.finish)
            return replace(inner, term=make.select(condition, inner.term, 0), finish=masked)
        indices = (index for load in visit.loads(self.opened(value)) for index in load.indices)
        if self.varies(condition) or depends_on_data(*indices):
            self.refuse(f"which terms count depends on {condition}, which is not known in time")
        inner = self.separate(value, known)
        return replace(inner, finish=_where(lambda _: condition, inner.finish))

    def _exponential(self, call: Call, known: Known, stage: Load | None) -> Separated:
        """`exp(k * x + late)` is `exp(k * (x - m))` times itself at `x = m`, for any `m`."""
        running, exponent = self.running, self.opened(call.args[0])
        found = running and running.op in ("max", "min") and self.affine(exponent, running, known)
        if not running or not found:
            self.refuse(
                f"no maximum under the loop is seen to bound {exponent}, so it could overflow",
                "take the maximum of the very values in the exponent, indexed by the sum's own "
                "axes; parts must be contiguous",
            )
        x, slope, sign = found
        falls = sign == (1 if running.op == "max" else -1)
        if not self.subtracts_peak(exponent, x, exactly=not falls):
            why = f"{exponent} may not be greatest, and near zero, where {x} is at its {running.op}"
            self.refuse(why, "scale the values first, and then subtract their maximum")

        def repair(old: Expr, new: Expr) -> Expr:
            factor = make.call(call.op, slope(make.sub(self._wide(old), new)))
            return make.select(make.call("isinf", old), 1, factor)

        def is_stale(step: Expr) -> Expr:
            gap = slope(self._wide(step))
            most = (math.log if call.op == "exp" else math.log2)(self.headroom)
            if falls:
                return make.less(most, gap)
            return make.logical_not(make.binary("<=", make.call("abs", gap), most))

        shift = self.blocks.shift(is_stale) if self.headroom > 1 else running.value
        # While every score so far is masked, subtracting their maximum would give a NaN.
        limit = make.cast(x.dtype, shift)
        gap = slope(make.sub(x, make.select(make.call("isinf", limit), 0, limit)))
        rest = visit.rewrite_expr(exponent, lambda node: limit if node == x else node)
        finish = _applied("*", make.call(call.op, self._wide(rest)))
        term = make.call(call.op, make.cast(call.dtype, gap))
        # What the maximum has read needs no guard.
        is_safe = _same(unwidened(x), unwidened(running.operand))
        is_safe = is_safe and set(visit.loads(gap)) <= {shift, *visit.loads(x)}
        term = self.blocks.exponential(term, stage, bool(known) and not is_safe)
        masks = running.masks if is_safe and falls and _is_nonzero(slope(make.const(1.0))) else ()
        peak = self.headroom if falls else math.inf
        return Separated(term, peak, (finish,), ((shift, repair),), masks)

    def subtracts_peak(self, expr: Expr, x: Expr, *, exactly: bool) -> bool:
        """Whether the final maximum cancels `x`; with `exactly`, all of `expr`."""
        running = self.running
        assert running is not None

        def is_peak(node: Expr) -> bool:
            if isinstance(node, Load) and node.buffer in self.stages:
                return is_peak(self.stages[node.buffer](node.indices))
            match unwidened(node):
                case Select(_, Const(), value) | Select(_, value, Const()):  # a guard against -inf
                    return is_peak(value)
                case Binary(running.op, a, b) if not exactly:
                    return is_peak(a) or is_peak(b)
                case Load(buffer) as load:
                    return load == running.value or buffer in running.merged
            return False

        def expanded(node: Expr) -> Polynomial:
            if node == x or is_peak(node):
                return {(running.value,): 1}
            if isinstance(node, Load) and node.buffer in self.stages:
                return expanded(self.stages[node.buffer](node.indices))
            return _polynomial(node, expanded)

        left = (factors for factors, scale in expanded(expr).items() if abs(scale) > _ROUNDING)
        return not any(exactly or running.value in factors for factors in left)

    def affine(self, expr: Expr, running: Running, known: Known) -> tuple[Expr, Change, int] | None:
        """The part that `running` bounds, how `expr` moves with it, and which way, if known."""
        if _is_bounded(expr, running, known) and not self.is_late(expr):
            return expr, lambda step: step, 1
        parts = visit.operands(expr)
        moving = [place for place, part in enumerate(parts) if self.varies(part)]
        inner = self.affine(parts[moving[0]], running, known) if len(moving) == 1 else None
        if not inner:
            return None
        (x, slope, sign), is_first = inner, moving == [0]
        match expr:
            case Binary("+" | "-" as op) if is_first or op == "+":
                return inner
            case Binary("-") | Call("neg"):
                return x, lambda step: make.negate(slope(step)), -sign
            case Cast(dtype) if dtype.is_float and dtype.bits >= 16:
                return inner
            case Binary("*" | "/" as op) if is_first or op == "*":
                scale = parts[is_first]
                if not self.is_late(scale):
                    return x, lambda step: make.binary(op, slope(step), scale), sign * _sign(scale)
        return None


def _applied(op: BinaryOp, factor: Expr) -> Change:
    return lambda total: make.binary(op, total, factor)


def finished(total: Expr, finish: Collection[Change]) -> Expr:
    for change in finish:
        total = change(total)
    return total


def _where(test: Change, finish: tuple[Change, ...]) -> tuple[Change, ...]:
    return (lambda total: make.select(test(total), finished(total, finish), 0),)


def _is_bounded(value: Expr, running: Running, known: Known) -> bool:
    """Whether the maximum, or minimum, has taken in a value at least as extreme."""
    value, operand = unwidened(value), unwidened(running.operand)
    if _same(value, operand) or _magnitude_of(value) == _magnitude_of(operand) is not None:
        return True
    if isinstance(operand, Select):
        is_chosen = set(make.conjuncts(operand.condition)) <= set(known)
        if is_chosen or make.logical_not(operand.condition) in known:
            side = operand.if_true if is_chosen else operand.if_false
            return _is_bounded(value, replace(running, operand=side), known)
    if isinstance(value, Select) and value.if_false == identity(running.op, value.dtype):
        return _is_bounded(value.if_true, running, (*known, *make.conjuncts(value.condition)))
    return False


def _magnitude_of(expr: Expr) -> Expr | None:
    return unwidened(expr.args[0]) if isinstance(expr, Call) and expr.op == "abs" else None


def _polynomial(expr: Expr, of: Callable[[Expr], Polynomial]) -> Polynomial:
    """One step of multiplying out. What is no sum or product stays a factor."""
    pairs: Iterable[tuple[tuple[Expr, ...], float]]
    match expr:
        case Const(value):
            return {(): value}
        case Cast(_, value) if value.dtype.is_float:
            return of(value)
        case Call("neg", (value,)):
            return {factors: -scale for factors, scale in of(value).items()}
        case Binary("+" | "-" as op, a, b):
            pairs = (*of(a).items(), *of(b if op == "+" else make.negate(b)).items())
        case Binary("/", a, b) if a != 1:
            return of(make.mul(a, make.binary("/", 1, b)))
        case Binary("/", _, Const(value)) if value:
            return {(): 1 / value}
        case Binary("*", a, b):
            both = itertools.product(of(a).items(), of(b).items())
            pairs = ((tuple(sorted(f + g, key=hash)), s * t) for (f, s), (g, t) in both)
        case _:
            return {(expr,): 1}
    total: Polynomial = {}
    for factors, scale in pairs:
        total[factors] = total.get(factors, 0) + scale
    return total


def _same(a: Expr, b: Expr) -> bool:
    """Equal, but for the order of the operands of sums and products."""
    if isinstance(a, Binary) and isinstance(b, Binary) and a.op == b.op and a.op in ("+", "*"):
        return (_same(a.a, b.a) and _same(a.b, b.b)) or (_same(a.a, b.b) and _same(a.b, b.a))
    return a == b


def _sign(expr: Expr) -> int:
    """Zero if it is not known."""
    match expr:
        case Const(value):
            return (value > 0) - (value < 0)
        case Call("sqrt" | "rsqrt" | "exp" | "exp2" | "abs"):
            return 1
        case Binary("*" | "/", a, b):
            return _sign(a) * _sign(b)
        case Cast(_, value):
            return _sign(value)
    return 0


def _is_nonzero(expr: Expr) -> bool:
    return not visit.variables(expr) and not visit.loads(expr) and scalar.evaluate(expr, {}) != 0


def _peak(expr: Expr) -> float:
    if isinstance(expr, Const):
        return abs(expr.value)
    bound = max(expr.dtype.highest, -expr.dtype.lowest)
    if isinstance(expr, Select):
        return max(_peak(expr.if_true), _peak(expr.if_false))
    return min(bound, _peak(expr.value)) if isinstance(expr, Cast) else bound
