"""`tvm.tir`: schedules, functions, and the constructors that index maps and intrinsics use."""

from __future__ import annotations

from looptir.driver.schedule import Schedule
from looptir.intrin import TensorIntrin
from looptir.ir import IndexMap, PrimFunc, make, maths
from looptir.ir.dtype import as_dtype
from looptir.ir.errors import ScheduleError, ScriptError
from looptir.ir.maths import if_then_else, max_value, min_value
from looptir.ir.symbolic import Symbolic, describe, to_operand

__all__ = [
    "Cast",
    "FloatImm",
    "IndexMap",
    "IntImm",
    "PrimFunc",
    "Schedule",
    "ScheduleError",
    "Select",
    "TensorIntrin",
    "all",
    "any",
    "const",
    "if_then_else",
    "max_value",
    "min_value",
]


def const(value: object, dtype: object = None) -> Symbolic:
    number = to_operand(value)
    if not isinstance(number, int | float):
        raise ScriptError(f"a literal is a Python number, not {describe(value)}")
    return Symbolic(make.const(number, None if dtype is None else as_dtype(dtype)))


def IntImm(dtype: object, value: object) -> Symbolic:
    return const(value, dtype)


FloatImm = IntImm
Select = if_then_else
all = maths.all_of
any = maths.any_of


def Cast(dtype: object, value: object) -> Symbolic:
    return Symbolic(make.cast(as_dtype(dtype), to_operand(value)))
