"""C++ for each operation of the IR, given the code of its operands."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from looptir.ir.dtype import BFLOAT16, BOOL, FLOAT32, FLOAT64, HANDLE, DType, Number
from looptir.ir.errors import BuildError
from looptir.ir.expr import COMPARISONS
from looptir.ir.lowered.helper import Helper
from looptir.ir.lowered.pairs import DECODE, LOAD, PAIR
from looptir.target.emit import bits, functions, narrow_floats, pairs
from looptir.target.emit.code import Code, Level, Range, exact_range, infix, prefix, whole_range

_ON_BOOLS = {"and": "&&", "or": "||", "&": "&&", "|": "||", "^": "!="}
_DIVISIONS = {"//": "/", "truncdiv": "/", "%": "%", "truncmod": "%"}
_SUFFIXES = {"int32": "", "uint32": "u", "int64": "LL", "uint64": "ULL"}


class Operations:
    """Takes C++'s own operator where that is right, and otherwise a helper, which it collects."""

    def __init__(self, on_gpu: bool = False, fp8_cvt: bool = False) -> None:
        self.helpers: dict[Helper, None] = {}  # each after those it needs
        self.on_gpu, self._fp8_cvt = on_gpu, fp8_cvt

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

    def apply(self, helper: Helper, *args: Code, template: str = "") -> Code:
        text = f"{self.use(helper)}{template}({', '.join(arg.text for arg in args)})"
        return Code(text, is_data=any(arg.is_data for arg in args))

    def c_cast(self, value: Code, dtype: DType) -> Code:
        return prefix(f"({self.type_name(dtype)})", value)

    def literal(self, value: Number, dtype: DType) -> Code:
        if dtype == BOOL:
            return Code("true" if value else "false")
        if dtype.is_float:
            return self._float_literal(float(value), dtype)
        value = int(value)
        suffix = _SUFFIXES.get(dtype, "")
        code = Code(f"{value}{suffix}", Level.UNARY if value < 0 else Level.ATOM)
        if dtype.bits < 32:
            code = self.c_cast(code, dtype)
        elif value == dtype.lowest < 0:  # Its magnitude would have a wider type.
            code = Code(f"{value + 1}{suffix} - 1", Level.SUM)
        return replace(code, range=Range(value, value))

    def _float_literal(self, value: float, dtype: DType) -> Code:
        if dtype in narrow_floats.NAMES:
            return self._narrowed(self._float_literal(value, FLOAT32), dtype)
        if math.isfinite(value):  # Both print the fewest digits that read back exactly.
            code = Code(repr(abs(value)) if dtype == FLOAT64 else f"{np.float32(abs(value))!s}f")
        else:
            code = self.apply(functions.QUIET_NAN if math.isnan(value) else functions.INFINITY)
            code = self.cast(code, FLOAT32, dtype)
        return prefix("-", code) if math.copysign(1, value) < 0 else code

    def _widened(self, value: Code, dtype: DType) -> Code:
        if dtype not in narrow_floats.NAMES:
            return value
        return self.apply(narrow_floats.widen_helper(dtype, self._fp8_cvt), value)

    def _narrowed(self, value: Code, dtype: DType) -> Code:
        if dtype not in narrow_floats.NAMES:
            return value
        return self.apply(narrow_floats.narrow_helper(dtype, self._fp8_cvt), value)

    def cast(self, value: Code, source: DType, dtype: DType) -> Code:
        if source == dtype:
            return value
        if source in narrow_floats.NAMES:
            return self.cast(self._widened(value, source), FLOAT32, dtype)
        if dtype in narrow_floats.NAMES:
            return self._narrowed(self._float_to_round(value, source, dtype), dtype)
        if dtype == BOOL:
            return infix(value, "!=", Code("0"))
        if source.is_float and dtype.is_integer:
            return self.apply(functions.SATURATING_CASTS[dtype], value)
        code = self.c_cast(value, dtype)
        if dtype.is_integer and (known := value.range or whole_range(source)).fits(dtype):
            return replace(code, range=known)
        return code

    def _float_to_round(self, value: Code, source: DType, dtype: DType) -> Code:
        """A float32 that rounds to `dtype` just as `value` itself would."""
        # An integer that is inexact as a float32 overflows every narrow type but bfloat16.
        if source.is_integer and source.bits >= 32 and dtype == BFLOAT16:
            if source.bits == 64:
                value = self.apply(functions.ODD_DOUBLE, value)
            return self.apply(functions.ODD_FLOAT, value)
        if source == FLOAT64:
            return self.apply(functions.ODD_FLOAT, value)
        return self.cast(value, source, FLOAT32)

    def binary(self, op: str, a: Code, b: Code, dtype: DType, in_index: bool) -> Code:
        if op in COMPARISONS:
            return infix(self._widened(a, dtype), op, self._widened(b, dtype))
        if dtype == BOOL:
            return infix(a, _ON_BOOLS[op], b)
        if dtype.is_integer:
            return self._integer_binary(op, a, b, dtype, in_index)
        if op in ("min", "max"):
            if dtype in narrow_floats.NAMES:
                return self.apply(functions.narrow_extremum(op, dtype, self._fp8_cvt), a, b)
            return self.apply(functions.float_extremum(op, dtype), a, b)
        if dtype in narrow_floats.NAMES:
            self.use(narrow_floats.operator_helper(dtype, op, self._fp8_cvt))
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
            return replace(self.apply(helper, a, b), range=result)
        if op == "+" and b.text.startswith("-") and b.text[1:].rstrip("L").isdecimal():
            op, b = "-", Code(b.text[1:])
        code = infix(a, _DIVISIONS.get(op, op), b)
        return replace(self._demoted(code, dtype), range=result)

    def _is_plain(self, op: str, a: Range, b: Range, dtype: DType, fits: bool) -> bool:
        """Whether C++'s operator means the same as the IR's, for operands in these ranges."""
        # Narrow operands are promoted to int, which only a product of two uint16 can overflow.
        promoted_safely = dtype.bits < 32 and (dtype, op) != ("uint16", "*")
        unsigned = dtype.kind == "uint" and dtype.bits >= 32
        if op in ("+", "-", "*"):  # The host's compiler is given -fwrapv.
            return fits or promoted_safely or unsigned or not self.on_gpu
        if op in _DIVISIONS:
            return b.low > 0 and (a.low >= 0 or op.startswith("trunc"))
        if op in ("<<", ">>"):
            count_is_valid = b.low >= 0 and b.high < dtype.bits
            return count_is_valid and (op == ">>" or unsigned or (fits and a.low >= 0))
        return op in ("&", "|", "^")

    def _demoted(self, value: Code, dtype: DType) -> Code:
        """Undo C++'s promotion of narrow integers."""
        return self.c_cast(value, dtype) if dtype.bits < 32 else value

    def call(self, op: str, args: list[Code], source: DType, dtype: DType, in_index: bool) -> Code:
        value = args[0]
        if op == "reinterpret":
            return self.apply(functions.BIT_CAST, value, template=f"<{self.type_name(dtype)}>")
        if source in narrow_floats.NAMES:
            if op == "neg":
                self.use(narrow_floats.sign_helper(dtype, op))
                return prefix("-", value)
            if op == "abs":
                return self.apply(narrow_floats.sign_helper(dtype, op), value)
            if op == "fma":
                return self.apply(functions.narrow_fma(dtype, self._fp8_cvt), *args)
        if source.is_float:
            wide = [self._widened(arg, source) for arg in args]
            working = FLOAT64 if source == FLOAT64 else FLOAT32
            return self._narrowed(self._float_call(op, wide, working), dtype)
        match op:
            case "not":
                return prefix("!", value)
            case "~":
                return self._demoted(prefix("~", value), dtype)
            case "neg":
                return self._integer_binary("-", self.literal(0, dtype), value, dtype, in_index)
            case "abs":
                return self.apply(functions.ABSOLUTE, value) if dtype.kind == "int" else value
            case "philox":
                return self.apply(bits.PHILOX, *args)
        if op in bits.BIT_NAMES:
            return self.apply(bits.bit_function(op, dtype), *args)
        raise BuildError(f"{op} of {source} has no C++ spelling; lowering must expand it")

    def _float_call(self, op: str, args: list[Code], dtype: DType) -> Code:
        match op:
            case "neg":
                return prefix("-", args[0])
            case "isnan":
                return self.apply(functions.IS_NAN, *args)
            case "isinf":
                return self.apply(functions.IS_INF, *args)
            case "rsqrt" | "sigmoid":
                return self.apply(functions.composite_function(op, dtype), *args)
            case "ldexp":
                return self.apply(functions.scale_by_power(dtype), *args)
            case "floordiv" | "floormod":
                return self.apply(functions.float_division(op, dtype), *args)
        if op in functions.APPROXIMATIONS:
            return self.apply(functions.APPROXIMATIONS[op], *args)
        if op not in functions.C_MATH:
            raise BuildError(f"{op} of {dtype} has no C++ spelling; lowering must expand it")
        return self.apply(functions.math_function(op, dtype), *args)

    def on_pairs(self, op: str, args: list[Code], dtype: DType) -> Code:
        self.type_name(dtype)  # A pair's type brings the functions that make one.
        if op in (PAIR, LOAD):
            return Code(f"{op}({', '.join(arg.text for arg in args)})", is_data=True)
        if op == DECODE:
            return self.apply(pairs.decode_helper(dtype), *args)
        helper = pairs.arithmetic_helper(op, dtype)
        if op not in pairs.OPERATORS:
            return self.apply(helper, *args)
        self.use(helper)
        return infix(args[0], pairs.OPERATORS[op], args[1])
