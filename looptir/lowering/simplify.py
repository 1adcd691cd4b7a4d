"""Final index arithmetic: simplified, as wide as it must be, and truncating where it may."""

from __future__ import annotations

from dataclasses import dataclass, replace

from looptir.ir import make
from looptir.ir.arith import Ranges, assume, negated, normalize, simplify_condition, to_expr
from looptir.ir.arith.conditions import compares_indices
from looptir.ir.arith.normal import Opaque
from looptir.ir.arith.widths import ANY_SIZE, substitute_wide
from looptir.ir.dtype import BOOL, INT32, INT64, UINT32, UINT64
from looptir.ir.expr import COMPARISONS, Address, Binary, Call, Const, Expr, Load, Select, Var
from looptir.ir.lowered.kernel import IN_BOUNDS
from looptir.ir.stmt import NOTHING, Declare, For, If, Invoke, Let, Print, Stmt, Store
from looptir.ir.visit import (
    loads,
    map_children,
    map_exprs,
    operands,
    substitute,
    variables_in,
    with_operands,
    with_own_exprs,
)
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.walks import ranges_inside, when
from looptir.lowering.widths import size_limit


def simplify_indices(kernel: KernelIR) -> KernelIR:
    tidier = Simplifier(size_limit(kernel.limits))
    setup, body = (tidier.stmt(stmt, kernel.ranges) for stmt in (kernel.setup, kernel.body))
    return replace(kernel, setup=setup, body=body)


@dataclass(frozen=True)
class Simplifier:
    size_limit: int = ANY_SIZE

    def index(self, expr: Expr, ranges: Ranges) -> Expr:
        """The same value, in int32 if that is provably enough, else in int64."""
        return self._values(self._sized(expr, ranges), ranges)

    def _sized(self, expr: Expr, ranges: Ranges) -> Expr:
        value = normalize(expr, ranges)
        if isinstance(value.atom, Opaque):
            return expr
        return to_expr(value, ranges.with_size_limit(self.size_limit))

    def _values(self, expr: Expr, ranges: Ranges) -> Expr:
        """Values keep their own arithmetic, which wraps; only what is inside them is tidied."""
        match expr:
            case Load(_, indices) | Address(_, indices):
                return with_operands(expr, [self.index(index, ranges) for index in indices])
            case Call(op, args) if op == IN_BOUNDS:
                return with_operands(expr, [self._argument(arg, ranges) for arg in args])
            case Select(condition, if_true, if_false):
                condition = simplify_condition(condition, ranges)
                a = self._values(if_true, assume(ranges, [condition]))
                b = self._values(if_false, assume(ranges, [negated(condition)]))
                return make.select(self._values(condition, ranges), a, b)
            case Binary(op, a, b) if (
                op in COMPARISONS and not loads(expr) and compares_indices(expr, ranges)
            ):
                return make.binary(op, self.index(a, ranges), self.index(b, ranges))
            case Binary("//" | "%" as op, a, b) if _truncates(a, b, ranges):
                a, b = self._values(a, ranges), self._values(b, ranges)
                return Binary("truncdiv" if op == "//" else "truncmod", a, b)
            case Binary("+" | "-" | "*" as op, a, b) if _may_overflow(expr, ranges):
                unsigned = UINT32 if expr.dtype == INT32 else UINT64
                a, b = (make.cast(unsigned, self._values(operand, ranges)) for operand in (a, b))
                return make.cast(expr.dtype, Binary(op, a, b))
        return with_operands(expr, [self._values(operand, ranges) for operand in operands(expr)])

    def _condition(self, expr: Expr, ranges: Ranges) -> Expr:
        return self._values(simplify_condition(expr, ranges), ranges)

    def _argument(self, expr: Expr, ranges: Ranges) -> Expr:
        if expr.dtype == BOOL:
            return self._condition(expr, ranges)
        if expr.dtype in (INT32, INT64):
            return make.cast(expr.dtype, self.index(expr, ranges))
        return self._values(expr, ranges)

    def stmt(self, stmt: Stmt, ranges: Ranges) -> Stmt:
        match stmt:
            case Store(buffer, indices, value):
                indices = tuple(self.index(index, ranges) for index in indices)
                return Store(buffer, indices, self._values(value, ranges))
            case Invoke(_, args):
                return replace(stmt, args=tuple(self._argument(arg, ranges) for arg in args))
            case Print(_, values):
                return with_own_exprs(stmt, [self._values(value, ranges) for value in values])
            case For():
                return self._loop(stmt, ranges)
        new = map_children(stmt, lambda child: self.stmt(child, ranges_inside(stmt, child, ranges)))
        match new:
            case If(condition, then, otherwise):
                otherwise = None if otherwise == NOTHING else otherwise
                if then == NOTHING and otherwise is None:
                    return NOTHING
                return when(self._condition(condition, ranges), then, otherwise)
            case Let(var, value, body):
                return (
                    Let(var, self._values(value, ranges), body)
                    if var in variables_in(body)
                    else body
                )
            case Declare(_, body) if body == NOTHING:
                return NOTHING
        return new

    def _is_long(self, extent: Expr, ranges: Ranges) -> bool:
        _, most = ranges.with_size_limit(self.size_limit).interval(normalize(extent, ranges))
        return most > INT32.highest

    def _loop(self, loop: For, ranges: Ranges) -> Stmt:
        extent = self.index(loop.extent, ranges)
        if extent == 1:
            return self.stmt(substitute(loop.body, {loop.var: Const(0)}), ranges)
        if loop.var.dtype == INT64 and extent.dtype == INT32:
            narrow = Var(loop.var.name)
            loop = replace(loop, var=narrow, body=substitute(loop.body, {loop.var: narrow}))
        elif loop.var.dtype == INT32 and self._is_long(loop.extent, ranges):
            old, wide = loop.var, Var(loop.var.name, INT64)
            body = map_exprs(loop.body, lambda expr: substitute_wide(expr, {old: wide}))
            loop = replace(loop, var=wide, body=body)
        body = self.stmt(loop.body, ranges_inside(loop, loop.body, ranges))
        if body == NOTHING or extent == 0:
            return NOTHING
        return replace(loop, extent=make.cast(loop.var.dtype, extent), body=body)


def _may_overflow(expr: Expr, ranges: Ranges) -> bool:
    """The printer trusts arithmetic on indices not to overflow, so what can must be unsigned."""
    signed = expr.dtype in (INT32, INT64) and not loads(expr)
    return signed and normalize(expr, ranges).atom == Opaque(expr)


def _truncates(a: Expr, b: Expr, ranges: Ranges) -> bool:
    """Both kinds of division give zero for a divisor of zero."""
    return ranges.proves(normalize(b, ranges)) and ranges.proves(normalize(a, ranges))
