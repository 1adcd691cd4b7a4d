"""Tensor expressions: define each tensor by a formula, and get a `PrimFunc`."""

from looptir.ir.builder import maths
from looptir.ir.builder.maths import Function, Operator, const, if_then_else, max_value, min_value
from looptir.ir.builder.spellings import Div
from looptir.te.function import create_prim_func
from looptir.te.reduction import comm_reducer, max, min, reduce_axis, sum
from looptir.te.tensor import Tensor, compute, placeholder, tag_scope, var

__all__ = [
    "Tensor",
    "abs",
    "all",
    "any",
    "ceil",
    "comm_reducer",
    "compute",
    "const",
    "cos",
    "create_prim_func",
    "div",
    "erf",
    "exp",
    "floor",
    "floordiv",
    "floormod",
    "if_then_else",
    "indexdiv",
    "indexmod",
    "isnan",
    "log",
    "max",
    "max_value",
    "min",
    "min_value",
    "placeholder",
    "power",
    "reduce_axis",
    "round",
    "rsqrt",
    "sigmoid",
    "sin",
    "size_var",
    "sqrt",
    "sum",
    "tag_scope",
    "tanh",
    "truncdiv",
    "truncmod",
    "var",
]  # fmt: skip

size_var = var
div = Div
floordiv = indexdiv = Operator("//")
floormod = indexmod = Operator("%")
truncdiv = Operator("truncdiv")
truncmod = Operator("truncmod")
all = maths.all_of
any = maths.any_of
abs = Function("abs")
ceil = Function("ceil")
cos = Function("cos")
erf = Function("erf")
exp = Function("exp")
floor = Function("floor")
isnan = Function("isnan")
log = Function("log")
round = Function("round")
rsqrt = Function("rsqrt")
sigmoid = Function("sigmoid")
sin = Function("sin")
sqrt = Function("sqrt")
tanh = Function("tanh")
power = Function("pow")
