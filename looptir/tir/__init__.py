"""`tvm.tir`: schedules, functions, and what formulas, index maps and intrinsics are made of."""

from __future__ import annotations

from looptir import te
from looptir.driver.build import build
from looptir.driver.schedule import Schedule
from looptir.intrin import TensorIntrin
from looptir.ir import IndexMap, PrimFunc
from looptir.ir.builder.maths import reinterpret
from looptir.ir.builder.operators import Symbolic
from looptir.ir.errors import ScheduleError
from looptir.script.tir import (
    And,
    Cast,
    Not,
    Or,
    Select,
    abs,
    all,
    any,
    atan,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    ceil,
    ceildiv,
    const,
    cos,
    erf,
    exp,
    exp2,
    floor,
    floordiv,
    floormod,
    if_then_else,
    infinity,
    isinf,
    isnan,
    likely,
    log,
    log1p,
    log2,
    log10,
    max_value,
    min_value,
    pow,
    round,
    rsqrt,
    shift_left,
    shift_right,
    sigmoid,
    sin,
    sqrt,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)
from looptir.script.tir import max as Max
from looptir.script.tir import min as Min
from looptir.te import comm_reducer, max, min, sum
from looptir.tir import function, schedule, tensor_intrin  # noqa: F401

__all__ = [
    "And", "Cast", "FloatImm", "IndexMap", "IntImm", "Max", "Min", "Not", "Or", "PrimFunc",
    "Schedule", "ScheduleError", "Select", "TensorIntrin", "Var", "abs", "all", "any", "atan",
    "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "build", "ceil", "ceildiv",
    "comm_reducer", "const", "cos", "erf", "exp", "exp2", "floor", "floordiv", "floormod",
    "if_then_else", "indexdiv", "indexmod", "infinity", "isinf", "isnan", "likely", "log", "log1p",
    "log2", "log10", "max", "max_value", "min", "min_value", "nearbyint", "pow", "power",
    "reinterpret", "round", "rsqrt", "shift_left", "shift_right", "sigmoid", "sin", "sqrt", "sum",
    "tan", "tanh", "trunc", "truncdiv", "truncmod",
]  # fmt: skip


def IntImm(dtype: object, value: float) -> Symbolic:
    return const(value, dtype)


def Var(name: str, dtype: object) -> Symbolic:
    """`te.var`."""
    return te.var(name, dtype)


FloatImm = IntImm
indexdiv = floordiv
indexmod = floormod
nearbyint = round
power = pow
