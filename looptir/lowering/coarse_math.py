"""What "fast_math" at 2 permits beside what it does at 1: the GPU's own approximate functions."""

from __future__ import annotations

import math

from looptir.ir import make, visit
from looptir.ir.dtype import FLOAT32
from looptir.ir.expr import Call, Expr, Load
from looptir.ir.lowered.kernel import COARSE_FUNCTIONS


def coarsened(expr: Expr) -> Expr:
    """An index stays exact. The `exp` and the division that this leaves are for level 1."""
    if isinstance(expr, Load):
        return expr
    expr = visit.with_operands(expr, [coarsened(part) for part in visit.operands(expr)])
    if not isinstance(expr, Call) or expr.dtype != FLOAT32 or len(expr.args) != 1:
        return expr
    match expr.op:
        case "log" | "log10":
            scale = math.log(2) if expr.op == "log" else math.log10(2)
            return make.mul(Call("fast_log2", expr.args, FLOAT32), scale)
        case "exp10":
            return make.call("exp2", make.mul(expr.args[0], math.log2(10)))
        case "sigmoid":
            return make.binary("/", 1.0, make.add(1.0, make.call("exp", make.negate(expr.args[0]))))
    return Call(f"fast_{expr.op}", expr.args, FLOAT32) if expr.op in COARSE_FUNCTIONS else expr
