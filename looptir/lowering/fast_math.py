"""Cheaper float32 arithmetic, for what a schedule annotated with "fast_math"."""

from __future__ import annotations

import math
from dataclasses import replace

from looptir.ir import make, scalar, visit
from looptir.ir.analysis.reducers import as_update
from looptir.ir.dtype import FLOAT32
from looptir.ir.expr import Binary, Buffer, Call, Const, Expr, Load, Select
from looptir.ir.lowered.kernel import FAST_DIVIDE, FAST_EXP2
from looptir.ir.stmt import Distributed, Stmt, Store
from looptir.lowering.kernel_ir import KernelIR


def is_moderate(number: float) -> bool:
    """Whether it can be inverted, or merged with another such, with no risk of overflow."""
    return 2.0**-30 < abs(number) < 2.0**30


def approximated(expr: Expr) -> Expr:
    """`ex2.approx` for exponentials, `div.full` for divisions, and fused multiply-adds."""
    match expr:
        case Call("exp" | "exp2" as op, (power,)) if expr.dtype == FLOAT32:
            power = _exponent(power)
            return Call(FAST_EXP2, (scaled(power, 1 / math.log(2) if op == "exp" else 1),), FLOAT32)
        case Call("isinf", (x,)) if x.dtype == FLOAT32:  # One comparison, where it would be two.
            return make.equal(make.call("abs", approximated(x)), make.const(math.inf))
        case Load() | Const():
            return expr
    expr = _cheaper(visit.with_operands(expr, [approximated(x) for x in visit.operands(expr)]))
    match expr:
        case Binary("+", Binary("*", a, b), c) | Binary("+", c, Binary("*", a, b)):
            return make.call("fma", a, b, c) if expr.dtype == FLOAT32 else expr
    return expr


def _exponent(power: Expr) -> Expr:
    """`x - max(x)` must cancel exactly however large `x` is, so its own difference stays."""
    match power:
        case Binary("*" | "/", _, _):
            return _cheaper(visit.with_operands(power, [*map(_exponent, visit.operands(power))]))
        case Binary("-", Binary("*" | "/" as op, a, Const() as c), Binary(by, b, d)) if (
            op == by and c == d
        ):  # Merged into a scale of `a`, `c` would keep it from cancelling `b`.
            return _exponent(make.binary(op, make.sub(a, b), c))
        case Binary("+" | "-" as op, a, b):
            return make.binary(op, approximated(a), approximated(b))
    return approximated(power)


def contracted(expr: Expr) -> Expr:
    """`x * k - m` as an `fma` where `k` is a power of two, so that it still cancels exactly."""

    def fused(node: Expr) -> Expr:
        match node:
            case Binary("-", Binary("*", x, Const(k) as scale), m) if node.dtype == FLOAT32:
                if math.frexp(k)[0] == 0.5 and k < 1:
                    return make.call("fma", x, scale, make.negate(m))
        return node

    return visit.rewrite_expr(expr, fused)


def _cheaper(expr: Expr) -> Expr:
    parts = visit.operands(expr)
    if expr.dtype != FLOAT32 or not parts or isinstance(expr, Load):
        return expr
    if all(isinstance(part, Const) for part in parts):
        return Const(scalar.evaluate(expr, {}), FLOAT32)
    match expr:
        case Binary("/", a, Const(divisor)) if is_moderate(divisor):
            return scaled(a, 1 / divisor)
        case Binary("/", a, b) if _is_row_of(b, a):
            # The compiler then divides once for each row.
            rest, top = (a.a, a.b) if isinstance(a, Binary) and a.op == "*" else (a, a)
            if not _is_row_of(top, a):
                rest, top = a, make.const(1.0)
            return make.mul(rest, Call(FAST_DIVIDE, (top, b), FLOAT32))
        case Binary("/", a, b):
            return Call(FAST_DIVIDE, (a, b), FLOAT32)
        case Binary("*", a, Const(factor)) | Binary("*", Const(factor), a):
            return scaled(a, factor)
    return expr


def _is_row_of(part: Expr, whole: Expr) -> bool:
    """Whether it comes from fragments, and changes along fewer loops."""
    is_held = all(load.buffer.is_fragment for load in visit.loads(part))
    return is_held and bool(visit.loads(part)) and visit.variables(part) < visit.variables(whole)


def scaled(value: Expr, factor: float) -> Expr:
    match value:
        case Binary("*", inner, Const(own)) if is_moderate(own) and is_moderate(factor):
            return scaled(inner, own * factor)
    return value if factor == 1 else make.mul(value, factor)


def without_scale(expr: Expr) -> tuple[Expr, Const] | None:
    """A value and a positive constant, whose product is exactly `expr`."""
    match expr:
        case Binary("*", value, Const() as scale) | Binary("*", Const() as scale, value):
            return (value, scale) if expr.dtype == FLOAT32 and 0 < scale.value < math.inf else None
        case Select(_, value, Const(edge)) | Select(_, Const(edge), value):
            if abs(edge) in (0, math.inf) and (inner := without_scale(value)):
                parts = [inner[0] if part is value else part for part in visit.operands(expr)]
                return visit.with_operands(expr, parts), inner[1]
    return None


def sink_scales(kernel: KernelIR) -> KernelIR:
    """A fragment's constant scale moves to its readers, where maxima and exponentials absorb it."""
    nests = (x for x in visit.walk(kernel.body) if isinstance(x, Distributed) and x.fast_math)
    for store in [x for nest in nests for x in visit.walk(nest) if isinstance(x, Store)]:
        if store.buffer.is_fragment and without_scale(store.value):
            kernel = kernel.with_body(_with_scale_sunk(kernel.body, store.buffer))
    return kernel


def _with_scale_sunk(body: Stmt, buffer: Buffer) -> Stmt:
    stores = [node for node in visit.walk(body) if isinstance(node, Store)]
    own, *others = (store for store in stores if store.buffer is buffer)
    readers = [store for store in stores if buffer in visit.buffers_read(store)]
    if others or not (parts := without_scale(own.value)) or not all(map(_absorbs_scales, readers)):
        return body

    def read(expr: Expr) -> Expr:
        is_read = isinstance(expr, Load) and expr.buffer is buffer
        return make.mul(expr, parts[1]) if is_read else expr

    def moved(stmt: Stmt) -> Stmt:
        if stmt is own:
            return replace(own, value=parts[0])
        if not any(load.buffer is buffer for load in visit.loads(*visit.own_exprs(stmt))):
            return stmt
        return visit.with_own_exprs(
            stmt, [visit.rewrite_expr(x, read) for x in visit.own_exprs(stmt)]
        )

    return visit.rewrite(body, moved)


def _absorbs_scales(store: Store) -> bool:
    calls = (node for node in visit.walk_expr(store.value) if isinstance(node, Call))
    update = as_update(store)
    return any(x.op == FAST_EXP2 for x in calls) or bool(update and update.op in ("max", "min"))
