"""Printing expressions. The text of each has exactly the C++ type of its dtype."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import assert_never

from looptir.ir.dtype import FLOAT32, FLOAT64, HANDLE, DType
from looptir.ir.errors import BuildError
from looptir.ir.expr import Address, Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Var
from looptir.ir.lowered.foreign import EXTERN, VLOAD, split_op
from looptir.ir.lowered.helper import Helper
from looptir.target.emit import narrow_floats, pairs
from looptir.target.emit.code import Code, Level, Range, select
from looptir.target.emit.functions import C_TYPES, CHECKS
from looptir.target.emit.narrow_floats import DEVICE, NAMES, type_helper
from looptir.target.emit.operations import Operations

USER_SOURCE = "the C source of an intrinsic"  # as a helper's name
LOAD_PACKED = Helper(
    "load_packed",
    f"""template <typename T>
{DEVICE} T load_packed(const void* first) {{
  typedef T __attribute__((may_alias)) Packed;
  return *(const Packed*)first;
}}""",
)
_FLOAT_CONSTRAINTS = {FLOAT32: "f", FLOAT64: "d"}
_CONSTRAINTS = {16: "h", 32: "r", 64: "l"}


class ExprPrinter(Operations):
    """Knows what the variables and buffers in scope are called."""

    def __init__(self, on_gpu: bool = False, fp8_cvt: bool = False) -> None:
        super().__init__(on_gpu, fp8_cvt)
        self.variables: dict[Var, Code] = {}
        self.buffers: dict[Buffer, str] = {}
        self.scalars: set[Buffer] = set()  # the buffers that are plain C++ variables
        self.hardware: dict[str, Range] = {}  # "threadIdx.x" and its like

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> str:
        if buffer not in self.buffers or len(indices) > 1:
            raise BuildError(f"buffer {buffer.name} is not a flat buffer of this kernel")
        if buffer in self.scalars:
            return self.buffers[buffer]
        index = self.code(indices[0], in_index=True).text if indices else "0"
        return f"{self.buffers[buffer]}[{index}]"

    def code(self, expr: Expr, in_index: bool = False) -> Code:
        match expr:
            case Const(value, dtype):
                return self.literal(value, dtype)
            case Var():
                if expr not in self.variables:
                    raise BuildError(f"variable {expr.name} is used where it is not defined")
                return self.variables[expr]
            case Load(buffer, indices):
                return Code(self.element(buffer, indices), is_data=buffer not in self.scalars)
            case Address(buffer, indices):
                return Code(f"&{self.element(buffer, indices)}", Level.UNARY)
            case Cast(dtype, inner):
                return self.cast(self.code(inner, in_index), inner.dtype, dtype)
            case Binary(op, a, b):
                left, right = self.code(a, in_index), self.code(b, in_index)
                return self.binary(op, left, right, a.dtype, in_index)
            case Select(condition, if_true, if_false):
                parts = (self.code(part, in_index) for part in (condition, if_true, if_false))
                return select(*parts)
            case Call(op, args) if op in CHECKS:
                checked = self.apply(CHECKS[op], *(self.code(arg, True) for arg in args))
                return replace(checked, is_data=True)
            case Call() if split_op(expr)[0]:
                return self._escape(expr)
            case Call(op, args, dtype) if dtype in pairs.NAMES:
                return self.on_pairs(op, [self.code(arg) for arg in args], dtype)
            case Call(op, args, dtype):
                if not args:
                    return self._hardware_index(op)
                operands = [self.code(arg, in_index) for arg in args]
                return self.call(op, operands, args[0].dtype, dtype, in_index)
            case _:
                assert_never(expr)

    def effect(self, expr: Expr) -> str:
        """A statement that drops the value: scripts give a dtype even to a void function."""
        if isinstance(expr, Call) and split_op(expr)[0] == EXTERN:
            expr = replace(expr, dtype=HANDLE)
        return f"{self.code(expr).text};"

    def _escape(self, call: Call) -> Code:
        kind, rest = split_op(call)
        args = [self.code(arg) for arg in call.args]
        result = None if call.dtype == HANDLE else call.dtype
        if kind == VLOAD:
            code = self.apply(LOAD_PACKED, *args, template=f"<{self.type_name(call.dtype)}>")
        elif kind == EXTERN:
            code = Code(f"{rest}({', '.join(arg.text for arg in args)})")
            if result and result not in narrow_floats.NAMES:
                code = self.c_cast(code, result)
        elif self.on_gpu:
            code = self.apply(inline_ptx(rest, result, [arg.dtype for arg in call.args]), *args)
        else:
            raise BuildError("T.ptx needs a GPU target; on the CPU, use T.call_extern")
        return replace(code, is_data=True)

    def _hardware_index(self, name: str) -> Code:
        if name not in self.hardware:
            raise BuildError(f"{name} does not exist on this target")
        return Code(f"(int){name}", Level.UNARY, self.hardware[name])  # CUDA's are unsigned.


def inline_ptx(text: str, result: DType | None, arguments: Sequence[DType]) -> Helper:
    """A function around the text. The simulator never calls it, so it has no simulated body."""

    def operand(name: str, dtype: DType, mode: str = "") -> str:
        constraint = _FLOAT_CONSTRAINTS.get(dtype) or _CONSTRAINTS[dtype.bits]
        return f'"{mode}{constraint}"({name}{".bits" if dtype in NAMES else ""})'

    digest = hashlib.sha256(repr((text, result, arguments)).encode()).hexdigest()[:8]
    name = f"ptx_{digest}"
    parameters = ", ".join(
        f"{'const void*' if dtype == HANDLE else C_TYPES[dtype]} x{number}"
        for number, dtype in enumerate(arguments)
    )
    inputs = ", ".join(operand(f"x{number}", dtype) for number, dtype in enumerate(arguments))
    output = operand("result", result, "=") if result else ""
    clobber = ' : "memory"' if HANDLE in arguments or not result else ""
    lines = [f"asm volatile({json.dumps(text)} : {output} : {inputs}{clobber});"]
    if result:
        lines = [f"{C_TYPES[result]} result;", *lines, "return result;"]
    body = "".join(f"  {line}\n" for line in lines)
    source = f"{DEVICE} {C_TYPES[result] if result else 'void'} {name}({parameters}) {{\n{body}}}"
    needs = tuple(type_helper(dtype) for dtype in (result, *arguments) if dtype and dtype in NAMES)
    return Helper(name, source, simulated="", needs=needs)
