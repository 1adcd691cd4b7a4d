"""Printing expressions. The text of each has exactly the C++ type of its dtype."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, replace

import numpy as np

from looptir.ir.dtype import BFLOAT16, BOOL, FLOAT32, FLOAT64, HANDLE, DType, Number
from looptir.ir.errors import BuildError
from looptir.ir.expr import (
    COMPARISONS,
    Address,
    Binary,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Select,
    Var,
)
from looptir.ir.foreign import EXTERN, VLOAD, split_op
from looptir.ir.helper import Helper
from looptir.ir.pairs import DECODE, LOAD, PAIR
from looptir.target.emit import functions, narrow_floats, pairs
from looptir.target.emit.foreign import LOAD_PACKED, inline_ptx
from looptir.target.emit.ranges import Range, exact_range, hull, whole_range


class Level(enum.IntEnum):
    """How tightly an operator binds."""

    SELECT = 0
    OR = 1
    AND = 2
    BITWISE = 3
    COMPARE = 4
    SHIFT = 5
    SUM = 6
    PRODUCT = 7
    UNARY = 8
    ATOM = 9


_LEVELS = {
    "||": Level.OR,
    "&&": Level.AND,
    **dict.fromkeys(("&", "|", "^"), Level.BITWISE),
    **dict.fromkeys(COMPARISONS, Level.COMPARE),
    **dict.fromkeys(("<<", ">>"), Level.SHIFT),
    **dict.fromkeys(("+", "-"), Level.SUM),
    **dict.fromkeys(("*", "/", "%"), Level.PRODUCT),
}
# C++ would read these operands rightly without parentheses, but people do not.
_OPERAND_LEVELS = {
    Level.OR: Level.BITWISE,
    Level.BITWISE: Level.PRODUCT,
    Level.COMPARE: Level.SUM,
    Level.SHIFT: Level.UNARY,
}
_ON_BOOLS = {"and": "&&", "or": "||", "&": "&&", "|": "||", "^": "!="}
_DIVISIONS = {"//": "/", "truncdiv": "/", "%": "%", "truncmod": "%"}
_SUFFIXES = {"int32": "", "uint32": "u", "int64": "LL", "uint64": "ULL"}


@dataclass(frozen=True, slots=True)
class Code:
    text: str
    level: Level = Level.ATOM
    range: Range | None = None  # of an integer, if narrower than its dtype's
    is_data: bool = False  # it depends on the caller's values, so lowering has not sized it

    def at(self, level: Level) -> str:
        """The text, as an operand that must bind at least as tightly as `level`."""
        return self.text if self.level >= level else f"({self.text})"


def infix(a: Code, op: str, b: Code) -> Code:
    level = _LEVELS[op]
    left = _OPERAND_LEVELS.get(level, level)
    right = _OPERAND_LEVELS.get(level, Level(level + 1))
    if op == "||" and a.level == level:
        left = level
    return Code(f"{a.at(left)} {op} {b.at(right)}", level, is_data=a.is_data or b.is_data)


def prefix(op: str, value: Code) -> Code:
    operand = value.at(Level.ATOM if op == value.text[0] == "-" else Level.UNARY)
    return Code(op + operand, Level.UNARY, is_data=value.is_data)


class ExprPrinter:
    """Prints expressions, and collects the helpers that they call."""

    def __init__(self, arch: int | None) -> None:
        """`arch` is a GPU's version, as in 90, or None for the host."""
        self.helpers: dict[Helper, None] = {}  # each after those it needs
        self.variables: dict[Var, Code] = {}
        self.buffers: dict[Buffer, str] = {}
        self.scalars: set[Buffer] = set()  # the buffers that are plain C++ variables
        self.hardware: dict[str, Range] = {}  # "threadIdx.x" and its like
        self._arch = arch or 0
        self._signed_wraps = arch is None  # The host's compiler is given -fwrapv.

    def use(self, helper: Helper) -> str:
        if helper not in self.helpers:
            for needed in helper.needs:
                self.use(needed)
            self.helpers[helper] = None
        return helper.name

    def type_name(self, dtype: DType) -> str:
        if dtype in pairs.NAMES:
            return self.use(pairs.type_helper(dtype))
        if dtype in narrow_floats.NAMES:
            self.use(narrow_floats.type_helper(dtype))
        return "auto" if dtype == HANDLE else functions.C_TYPES[dtype]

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
                return self._literal(value, dtype)
            case Var():
                if expr not in self.variables:
                    raise BuildError(f"variable {expr.name} is used where it is not defined")
                return self.variables[expr]
            case Load(buffer, indices):
                return Code(self.element(buffer, indices), is_data=buffer not in self.scalars)
            case Address(buffer, indices):
                return Code(f"&{self.element(buffer, indices)}", Level.UNARY)
            case Cast(dtype, inner):
                return self._cast(self.code(inner, in_index), inner.dtype, dtype)
            case Binary(op, a, b):
                left, right = self.code(a, in_index), self.code(b, in_index)
                return self._binary(op, left, right, a.dtype, in_index)
            case Select(condition, if_true, if_false):
                parts = (self.code(part, in_index) for part in (condition, if_true, if_false))
                return _select(*parts)
            case Call() if split_op(expr)[0]:
                return self._escape(expr)
            case Call(op, args, dtype) if dtype in pairs.NAMES:
                return self._on_pairs(op, [self.code(arg) for arg in args], dtype)
            case Call(op, args, dtype):
                if not args:
                    return self._hardware_index(op)
                operands = [self.code(arg, in_index) for arg in args]
                return self._call(op, operands, args[0].dtype, dtype, in_index)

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
            code = self._apply(LOAD_PACKED, *args, template=f"<{self.type_name(call.dtype)}>")
        elif kind == EXTERN:
            code = Code(f"{rest}({', '.join(arg.text for arg in args)})")
            if result and result not in narrow_floats.NAMES:
                code = self._c_cast(code, result)
        elif self._arch:
            code = self._apply(inline_ptx(rest, result, [arg.dtype for arg in call.args]), *args)
        else:
            raise BuildError("T.ptx needs a GPU target; on the CPU, use T.call_extern")
        return replace(code, is_data=True)

    def _on_pairs(self, op: str, args: list[Code], dtype: DType) -> Code:
        self.type_name(dtype)  # A pair's type brings the functions that make one.
        if op in (PAIR, LOAD):
            return Code(f"{op}({', '.join(arg.text for arg in args)})", is_data=True)
        if op == DECODE:
            return self._apply(pairs.decode_helper(dtype, self._arch), *args)
        helper = pairs.arithmetic_helper(op, dtype, self._arch)
        if op not in pairs.OPERATORS:
            return self._apply(helper, *args)
        self.use(helper)
        return infix(args[0], pairs.OPERATORS[op], args[1])

    def _apply(self, helper: Helper, *args: Code, template: str = "") -> Code:
        text = f"{self.use(helper)}{template}({', '.join(arg.text for arg in args)})"
        return Code(text, is_data=any(arg.is_data for arg in args))

    def _c_cast(self, value: Code, dtype: DType) -> Code:
        return prefix(f"({self.type_name(dtype)})", value)

    def _hardware_index(self, name: str) -> Code:
        if name not in self.hardware:
            raise BuildError(f"{name} does not exist on this target")
        return Code(f"(int){name}", Level.UNARY, self.hardware[name])  # CUDA's are unsigned.

    def _literal(self, value: Number, dtype: DType) -> Code:
        if dtype == BOOL:
            return Code("true" if value else "false")
        if dtype.is_float:
            return self._float_literal(float(value), dtype)
        value = int(value)
        suffix = _SUFFIXES.get(dtype, "")
        code = Code(f"{value}{suffix}", Level.UNARY if value < 0 else Level.ATOM)
        if dtype.bits < 32:
            code = self._c_cast(code, dtype)
        elif value == dtype.lowest < 0:  # Its magnitude would have a wider type.
            code = Code(f"{value + 1}{suffix} - 1", Level.SUM)
        return replace(code, range=Range(value, value))

    def _float_literal(self, value: float, dtype: DType) -> Code:
        if dtype in narrow_floats.NAMES:
            return self._narrowed(self._float_literal(value, FLOAT32), dtype)
        if math.isfinite(value):  # Both print the fewest digits that read back exactly.
            code = Code(repr(abs(value)) if dtype == FLOAT64 else f"{np.float32(abs(value))!s}f")
        else:
            code = self._apply(functions.QUIET_NAN if math.isnan(value) else functions.INFINITY)
            code = self._cast(code, FLOAT32, dtype)
        return prefix("-", code) if math.copysign(1, value) < 0 else code

    def _widened(self, value: Code, dtype: DType) -> Code:
        if dtype not in narrow_floats.NAMES:
            return value
        return self._apply(narrow_floats.widen_helper(dtype, self._arch), value)

    def _narrowed(self, value: Code, dtype: DType) -> Code:
        if dtype not in narrow_floats.NAMES:
            return value
        return self._apply(narrow_floats.narrow_helper(dtype, self._arch), value)

    def _cast(self, value: Code, source: DType, dtype: DType) -> Code:
        if source == dtype:
            return value
        if source in narrow_floats.NAMES:
            return self._cast(self._widened(value, source), FLOAT32, dtype)
        if dtype in narrow_floats.NAMES:
            return self._narrowed(self._float_to_round(value, source, dtype), dtype)
        if dtype == BOOL:
            return infix(value, "!=", Code("0"))
        if source.is_float and dtype.is_integer:
            return self._apply(functions.SATURATING_CASTS[dtype], value)
        code = self._c_cast(value, dtype)
        if dtype.is_integer and (known := value.range or whole_range(source)).fits(dtype):
            return replace(code, range=known)
        return code

    def _float_to_round(self, value: Code, source: DType, dtype: DType) -> Code:
        """A float32 that rounds to `dtype` just as `value` itself would."""
        # An integer that is inexact as a float32 overflows every narrow type but bfloat16.
        if source.is_integer and source.bits >= 32 and dtype == BFLOAT16:
            if source.bits == 64:
                value = self._apply(functions.ODD_DOUBLE, value)
            return self._apply(functions.ODD_FLOAT, value)
        if source == FLOAT64:
            return self._apply(functions.ODD_FLOAT, value)
        return self._cast(value, source, FLOAT32)

    def _binary(self, op: str, a: Code, b: Code, dtype: DType, in_index: bool) -> Code:
        if op in COMPARISONS:
            return infix(self._widened(a, dtype), op, self._widened(b, dtype))
        if dtype == BOOL:
            return infix(a, _ON_BOOLS[op], b)
        if dtype.is_integer:
            return self._integer_binary(op, a, b, dtype, in_index)
        if op in ("min", "max"):
            if dtype in narrow_floats.NAMES:
                return self._apply(functions.narrow_extremum(op, dtype, self._arch), a, b)
            return self._apply(functions.float_extremum(op, dtype), a, b)
        if dtype in narrow_floats.NAMES:
            self.use(narrow_floats.operator_helper(dtype, op, self._arch))
        return infix(a, op, b)

    def _integer_binary(self, op: str, a: Code, b: Code, dtype: DType, in_index: bool) -> Code:
        left, right = a.range or whole_range(dtype), b.range or whole_range(dtype)
        exact = exact_range(op, left, right, dtype.bits)
        result = exact if exact and exact.fits(dtype) else None
        sized = in_index and not (a.is_data or b.is_data)
        if not self._is_plain(op, left, right, dtype, fits=sized or result is not None):
            helper = functions.INTEGER_OPERATIONS[op]
            if dtype.kind == "uint" and op in _DIVISIONS:
                helper = functions.UNSIGNED_DIV if _DIVISIONS[op] == "/" else functions.UNSIGNED_MOD
            return replace(self._apply(helper, a, b), range=result)
        if op == "+" and b.text.startswith("-") and b.text[1:].rstrip("L").isdecimal():
            op, b = "-", Code(b.text[1:])
        code = infix(a, _DIVISIONS.get(op, op), b)
        return replace(self._demoted(code, dtype), range=result)

    def _is_plain(self, op: str, a: Range, b: Range, dtype: DType, fits: bool) -> bool:
        """Whether C++'s operator means the same as the IR's, for operands in these ranges."""
        # Narrow operands are promoted to int, which only a product of two uint16 can overflow.
        promoted_safely = dtype.bits < 32 and (dtype, op) != ("uint16", "*")
        unsigned = dtype.kind == "uint" and dtype.bits >= 32
        if op in ("+", "-", "*"):
            return fits or promoted_safely or unsigned or self._signed_wraps
        if op in _DIVISIONS:
            return b.low > 0 and (a.low >= 0 or op.startswith("trunc"))
        if op in ("<<", ">>"):
            count_is_valid = b.low >= 0 and b.high < dtype.bits
            return count_is_valid and (op == ">>" or unsigned or (fits and a.low >= 0))
        return op in ("&", "|", "^")

    def _demoted(self, value: Code, dtype: DType) -> Code:
        """Undo C++'s promotion of narrow integers."""
        return self._c_cast(value, dtype) if dtype.bits < 32 else value

    def _call(self, op: str, args: list[Code], source: DType, dtype: DType, in_index: bool) -> Code:
        value = args[0]
        if op == "reinterpret":
            return self._apply(functions.BIT_CAST, value, template=f"<{self.type_name(dtype)}>")
        if source in narrow_floats.NAMES:
            if op == "neg":
                self.use(narrow_floats.sign_helper(dtype, op))
                return prefix("-", value)
            if op == "abs":
                return self._apply(narrow_floats.sign_helper(dtype, op), value)
            if op == "fma":
                return self._apply(functions.narrow_fma(dtype, self._arch), *args)
        if source.is_float:
            wide = [self._widened(arg, source) for arg in args]
            return self._narrowed(self._float_call(op, wide, _working_dtype(source)), dtype)
        match op:
            case "not":
                return prefix("!", value)
            case "~":
                return self._demoted(prefix("~", value), dtype)
            case "neg":
                return self._integer_binary("-", self._literal(0, dtype), value, dtype, in_index)
            case "abs":
                return self._apply(functions.ABSOLUTE, value) if dtype.kind == "int" else value
        raise BuildError(f"{op} of {source} has no C++ spelling; lowering must expand it")

    def _float_call(self, op: str, args: list[Code], dtype: DType) -> Code:
        match op:
            case "neg":
                return prefix("-", args[0])
            case "isnan":
                return self._apply(functions.IS_NAN, *args)
            case "isinf":
                return self._apply(functions.IS_INF, *args)
            case "rsqrt" | "sigmoid":
                return self._apply(functions.composite_function(op, dtype), *args)
        if op not in functions.C_MATH:
            raise BuildError(f"{op} of {dtype} has no C++ spelling; lowering must expand it")
        return self._apply(functions.math_function(op, dtype), *args)


def _working_dtype(dtype: DType) -> DType:
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def _select(condition: Code, if_true: Code, if_false: Code) -> Code:
    text = f"{condition.at(Level.OR)} ? {if_true.at(Level.OR)} : {if_false.text}"
    known = hull(*if_true.range, *if_false.range) if if_true.range and if_false.range else None
    return Code(text, Level.SELECT, known, if_true.is_data or if_false.is_data)
