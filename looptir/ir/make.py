"""Checked constructors for expressions: they promote operands and fold integer constants.

Integer arithmetic wraps at its dtype. `//` and `%` floor, and give 0 for a zero divisor. A shift
by the width or more, or by a negative count, shifts everything out. `min` and `max` propagate NaN.
Every float operation rounds once to its own dtype, and a float below 32 bits never has the other
operand of its arithmetic rounded to it first.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from looptir.ir.dtype import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType, Number, as_dtype
from looptir.ir.errors import ScriptError
from looptir.ir.expr import (
    COMPARISONS,
    FALSE,
    TRUE,
    Binary,
    BinaryOp,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Select,
    Var,
)
from looptir.ir.scalar import binary_function
from looptir.ir.stmt import Store

Operand = Expr | Number

# Functions of floats, by their number of arguments. Types below float32 compute in float32.
FLOAT_FUNCTIONS = {
    **dict.fromkeys(("exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "rsqrt"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "atan", "tanh", "sigmoid", "erf"), 1),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), 1),  # `round` goes to nearest even
    **dict.fromkeys(("asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"), 1),
    **dict.fromkeys(("exp10", "expm1", "cbrt", "erfc", "lgamma", "tgamma"), 1),
    **dict.fromkeys(("pow", "floordiv", "floormod", "truncmod"), 2),
    **dict.fromkeys(("atan2", "hypot", "copysign", "nextafter", "ldexp", "remainder"), 2),
    "fma": 3,
}
# Functions of integers, whose result has their dtype. "mulhi" is the upper half of a product.
BIT_FUNCTIONS = {**dict.fromkeys(("~", "popcount", "clz", "ctz", "bit_reverse"), 1), "mulhi": 2}
# The uint32 that Philox4x32-10 gives for (key, counter's upper half, lower half, word), as uint64.
PHILOX = "philox"
# The other calls are "neg", "abs", "not", "isnan", "isinf", "reinterpret" and these, which
# give the tile that is visited at a position. The two of `rasterize` take (position, rows, columns,
# group), and "zigzag" takes (position, count).
RASTER_COORDINATES = ("raster_row", "raster_col")
TILE_ORDERS = {**dict.fromkeys(RASTER_COORDINATES, 4), "zigzag": 2}

_NUMBERS = (int, float)  # `int | float` would be built anew for each test
_SHIFTS = ("<<", ">>")
_FLOAT_DIVISIONS = {"//": "floordiv", "%": "floormod", "truncmod": "truncmod"}
_BITWISE = ("&", "|", "^")
_MODULAR = frozenset(("+", "-", "*", *_BITWISE))
_FOLDED = frozenset(("+", "-", "*", "//", "%", "min", "max", *COMPARISONS))


def const(value: Number, dtype: DType | None = None) -> Const:
    """A literal. Without a dtype: bool, the narrower of int32 and int64 that fits, or float32."""
    dtype = dtype or _natural_dtype(value)
    converted = dtype.convert(value)
    if dtype.is_integer and converted != value:
        raise ScriptError(f"{value!r} is not a value of {dtype}")
    return Const(converted, dtype)


def _natural_dtype(value: Number) -> DType:
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, float):
        return FLOAT32
    if INT32.lowest <= value <= INT32.highest:
        return INT32
    return INT64 if value <= INT64.highest else UINT64


def as_expr(value: Operand) -> Expr:
    return const(value) if isinstance(value, _NUMBERS) else value


def constant_of(expr: Expr) -> int | None:
    """The value of an integer literal, else None."""
    return int(expr.value) if isinstance(expr, Const) and expr.dtype.is_integer else None


def cast(dtype: DType, value: Operand) -> Expr:
    if isinstance(value, _NUMBERS):
        return Const(dtype.convert(value), dtype)
    if value.dtype == dtype:
        return value
    if isinstance(value, Const):
        return Const(dtype.convert(value.value), dtype)
    return Cast(dtype, value)


def _rank(dtype: DType) -> tuple[int, ...]:
    return dtype.is_float, dtype.is_integer, dtype.bits, dtype.kind == "uint"


def common_dtype(a: DType, b: DType) -> DType:
    """Floats beat integers, which beat bool. Of one kind, the narrowest type that holds both."""
    if a == b:
        return a
    if a.is_float and b.is_float and a.bits == b.bits:
        return FLOAT32
    wider = max(a, b, key=_rank)
    if wider.kind != "uint" or "int" not in (a.kind, b.kind):
        return wider
    if wider == UINT64:
        raise ScriptError(f"no dtype holds both {a} and {b}; cast one of them with .astype()")
    return as_dtype(f"int{2 * wider.bits}")


def is_count(expr: Expr) -> bool:
    """Whether `expr` is made of sizes, indices and literals in a way that is never negative."""
    match expr:
        case Const(value):
            return expr.dtype.is_integer and value >= 0
        case Var():
            return expr.is_count
        case Binary(op, a, b) if op != "-" and op not in COMPARISONS:
            return is_count(b) and is_count(a)
        case Select(_, a, b):
            return is_count(a) and is_count(b)
        case Cast(dtype, value) if dtype.is_integer and dtype.bits > value.dtype.bits:
            return is_count(value)
    return False


def _is_index(expr: Expr) -> bool:
    """Like `is_count`, but it may subtract."""
    match expr:
        case Const():
            return expr.dtype.is_integer
        case Binary(op, a, b) if op not in COMPARISONS:
            return _is_index(b) and _is_index(a)
        case Select(_, a, b):
            return _is_index(a) and _is_index(b)
        case Call("neg" | "abs" | "~", (value,)):
            return _is_index(value)
    return is_count(expr)


def _beside_unsigned(value: Operand, other: Operand) -> Operand:
    """An index in the unsigned dtype of `other`, for an operator that no sign matters to."""
    if isinstance(value, _NUMBERS) or isinstance(other, _NUMBERS) or other.dtype.kind != "uint":
        return value
    fits = value.dtype.kind == "int" and value.dtype.bits <= other.dtype.bits
    is_literal = isinstance(value, Const)  # A typed one says that it is signed.
    return cast(other.dtype, value) if fits and not is_literal and _is_index(value) else value


def unify(a: Operand, b: Operand) -> tuple[Expr, Expr]:
    """Both operands in one dtype. A Python number adapts to the other operand."""
    if isinstance(a, _NUMBERS):
        if isinstance(b, _NUMBERS):
            dtype = max(_natural_dtype(a), _natural_dtype(b), key=_rank)
            return const(a, dtype), const(b, dtype)
        a = _adapt(a, b.dtype)
    elif isinstance(b, _NUMBERS):
        b = _adapt(b, a.dtype)
    if a.dtype is b.dtype:
        return a, b
    for unsigned, other in ((a.dtype, b), (b.dtype, a)):
        if unsigned.kind == "uint" and unsigned.bits >= other.dtype.bits and is_count(other):
            return cast(unsigned, a), cast(unsigned, b)
    dtype = common_dtype(a.dtype, b.dtype)
    return cast(dtype, a), cast(dtype, b)


def _adapt(number: Number, dtype: DType) -> Const:
    if dtype.is_float:
        return const(number, dtype)
    if dtype.is_integer and isinstance(number, int) and dtype.lowest <= number <= dtype.highest:
        return Const(int(number), dtype)
    return const(number)


def _rounds_early(dtype: DType, *operands: Operand) -> bool:
    """Whether `dtype` is a float below 32 bits that may not hold one of `operands` exactly."""
    if not dtype.float_format or dtype.bits >= 32:
        return False
    for operand in operands:
        value = operand.value if isinstance(operand, Const) else operand
        if isinstance(value, _NUMBERS):
            if dtype.convert(value) != value and value == value:
                return True
        elif value.dtype.is_integer and _magnitude(value) > 2 << dtype.float_format.mantissa_bits:
            return True
    return False


def is_lost_in(dtype: DType, number: Number) -> bool:
    """Whether rounding to a float dtype takes `number` to zero, or out of the dtype's range."""
    assert dtype.float_format
    rounded = dtype.convert(number)
    saturates = dtype.float_format.saturates and abs(number) > dtype.highest
    return saturates or (rounded != number and abs(rounded) in (0, math.inf))


def _is_in_range(operand: Operand, dtype: DType) -> bool:
    return isinstance(operand, float) and not is_lost_in(dtype, operand)


def _magnitude(expr: Expr) -> float:
    """A bound on an integer's size that sees through masks, so that packed codes stay cheap."""
    whole = max(-expr.dtype.lowest, expr.dtype.highest)
    bound = math.inf
    match expr:
        case Const(value):
            return abs(value)
        case Binary("&" | "%", _, Const(limit)) | Binary("&", Const(limit), _) if limit >= 0:
            return limit
        case Binary("+" | "-", a, b) if expr.dtype.kind == "int":
            bound = _magnitude(a) + _magnitude(b)
        case Cast(dtype, value) if dtype.kind == "int" and not value.dtype.is_float:
            bound = _magnitude(value)
        case Select(_, a, b):
            bound = max(_magnitude(a), _magnitude(b))
    return min(bound, whole)


def _needs_float64(number: Operand, other: Operand) -> bool:
    """Whether float32 could misjudge how a Python float compares with an integer."""
    if not isinstance(number, float) or not as_expr(other).dtype.is_integer:
        return False
    rounded = float(FLOAT32.convert(number))
    return abs(number) >= 1 << 24 or (rounded != number and rounded.is_integer())


def _shift_count(value: Operand, count: Operand) -> Operand:
    """A count takes the signedness of what it shifts. One that this changes is too large anyway."""
    if isinstance(value, _NUMBERS) or isinstance(count, _NUMBERS):
        return count
    if {value.dtype.kind, count.dtype.kind} != {"int", "uint"}:
        return count
    if value.dtype.kind == "uint" and count.dtype.bits > value.dtype.bits:
        return count
    return cast(as_dtype(f"{value.dtype.kind}{max(value.dtype.bits, count.dtype.bits)}"), count)


def _signed_beside_uint64(op: BinaryOp, left: Operand, right: Operand) -> Expr | None:
    """Their comparison, if that is what they are. No dtype holds both."""
    for signed, other, if_negative in ((left, right, "<"), (right, left, ">")):
        if isinstance(other, _NUMBERS) or other.dtype is not UINT64:
            continue
        if (expr := as_expr(signed)).dtype.kind == "int" and not is_count(expr):
            unsigned = binary(op, cast(UINT64, left), cast(UINT64, right))
            return select(less(expr, 0), op[0] in (if_negative, "!"), unsigned)
    return None


def binary(op: BinaryOp, left: Operand, right: Operand) -> Expr:
    if op in ("and", "or"):
        return _logical(op, as_condition(left), as_condition(right))
    if op in COMPARISONS and (mixed := _signed_beside_uint64(op, left, right)):
        return mixed
    if op in _MODULAR:
        left, right = _beside_unsigned(left, right), _beside_unsigned(right, left)
    a, b = unify(left, _shift_count(left, right) if op in _SHIFTS else right)
    dtype = a.dtype
    if dtype.is_float:
        if op in _SHIFTS + _BITWISE:
            raise ScriptError(f"`{op}` needs integers, not {dtype}")
        if op in COMPARISONS and dtype == FLOAT32:
            if _needs_float64(left, right) or _needs_float64(right, left):
                a, b = cast(FLOAT64, left), cast(FLOAT64, right)
        elif op in COMPARISONS and any(_is_in_range(x, dtype) for x in (left, right)):
            pass  # As in NumPy and PyTorch, so that `x == 0.1` finds a stored 0.1.
        elif op not in ("min", "max") and _rounds_early(dtype, left, right):
            wide = _float_binary(op, cast(FLOAT32, left), cast(FLOAT32, right))
            return wide if op in COMPARISONS else cast(dtype, wide)
        return _float_binary(op, a, b)
    if dtype == BOOL and op in ("&", "|"):  # Python code cannot overload `and` and `or`.
        return _logical("and" if op == "&" else "or", a, b)
    if dtype == BOOL and op not in (*COMPARISONS, *_BITWISE):
        a, b, dtype = cast(INT32, a), cast(INT32, b), INT32
    if op == "/":
        raise ScriptError("`/` on integers is ambiguous; write `//`, or a float as in `1.0 / n`")
    return _fold(op, a, b) or Binary(op, a, b)


def _float_binary(op: BinaryOp, a: Expr, b: Expr) -> Expr:
    if op == "truncdiv":
        return call("trunc", Binary("/", a, b))
    return call(_FLOAT_DIVISIONS[op], a, b) if op in _FLOAT_DIVISIONS else Binary(op, a, b)


def _fold(op: BinaryOp, a: Expr, b: Expr) -> Expr | None:
    x, y = constant_of(a), constant_of(b)
    if x is not None and y is not None and op in _FOLDED:
        return cast(BOOL if op in COMPARISONS else a.dtype, binary_function(op, a.dtype)(x, y))
    if (y == 0 and op in ("+", "-")) or (y == 1 and op in ("*", "//")):
        return a
    if (x == 0 and op == "+") or (x == 1 and op == "*"):
        return b
    return None


def as_condition(value: Operand) -> Expr:
    """A bool as it is; a number is true when it is not zero."""
    expr = as_expr(value)
    return expr if expr.dtype == BOOL else binary("!=", expr, 0)


def _logical(op: BinaryOp, a: Expr, b: Expr) -> Expr:
    neutral = TRUE if op == "and" else FALSE
    if isinstance(a, Const):
        return b if a == neutral else a
    return a if b == neutral else Binary(op, a, b)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = binary("and", result, condition)
    return result


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    """The inverse of `all_of`."""
    if isinstance(condition, Binary) and condition.op == "and":
        return conjuncts(condition.a) + conjuncts(condition.b)
    return () if condition == TRUE else (condition,)


def logical_not(value: Operand) -> Expr:
    condition = as_condition(value)
    if isinstance(condition, Const):
        return Const(not condition.value, BOOL)
    return Call("not", (condition,), BOOL)


def select(condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    test = as_condition(condition)
    a, b = unify(if_true, if_false)
    if isinstance(test, Const):
        return a if test.value else b
    return Select(test, a, b)


def or_zero(condition: Operand, value: Expr) -> Expr:
    return select(condition, value, cast(value.dtype, 0))


def store(element: Load, value: Expr) -> Store:
    return Store(element.buffer, element.indices, cast(element.dtype, value))


def negate(value: Operand) -> Expr:
    expr = as_expr(value)
    if expr.dtype == BOOL:
        expr = cast(INT32, expr)
    if isinstance(expr, Const):
        return cast(expr.dtype, -expr.value)
    return Call("neg", (expr,), expr.dtype)


def reinterpret(dtype: DType, value: Expr) -> Expr:
    if dtype.bits != value.dtype.bits or BOOL in (dtype, value.dtype):
        raise ScriptError(f"cannot reinterpret {value.dtype} as {dtype}; it needs equal widths")
    return value if dtype == value.dtype else Call("reinterpret", (value,), dtype)


def call(op: str, *operands: Operand) -> Expr:
    """A built-in function other than "neg", "not" and "reinterpret", which have constructors."""
    count = TILE_ORDERS.get(op) or BIT_FUNCTIONS.get(op) or FLOAT_FUNCTIONS.get(op, 1)
    if len(operands) != count:
        raise ScriptError(f"{op} takes {count} argument(s), not {len(operands)}")
    dtype = as_expr(functools.reduce(lambda a, b: unify(a, b)[0], operands)).dtype
    if op in FLOAT_FUNCTIONS and not dtype.is_float:
        if op in ("floor", "ceil", "trunc", "round"):
            return as_expr(operands[0])
        dtype = FLOAT32
    if op in (*BIT_FUNCTIONS, *TILE_ORDERS) and not dtype.is_integer:
        raise ScriptError(f"`{op}` needs integers, not {dtype}")
    if op == "nextafter" and dtype.bits < 32:
        raise ScriptError(f"nextafter takes float32 or float64, not {dtype}")
    if _rounds_early(dtype, *operands):
        return cast(dtype, call(op, *(cast(FLOAT32, operand) for operand in operands)))
    args = tuple(cast(dtype, operand) for operand in operands)
    if op in ("isnan", "isinf"):
        return Call(op, args, BOOL) if dtype.is_float else FALSE
    return Call(op, args, dtype)


def add(a: Operand, b: Operand) -> Expr:
    return binary("+", a, b)


def sub(a: Operand, b: Operand) -> Expr:
    return binary("-", a, b)


def mul(a: Operand, b: Operand) -> Expr:
    return binary("*", a, b)


def floordiv(a: Operand, b: Operand) -> Expr:
    return binary("//", a, b)


def floormod(a: Operand, b: Operand) -> Expr:
    return binary("%", a, b)


def ceildiv(a: Operand, b: Operand) -> Expr:
    if isinstance(a, Const) and isinstance(b, int) and b:
        return cast(a.dtype, -(-int(a) // b))  # The sum below could wrap.
    return floordiv(add(a, b - 1 if isinstance(b, int) else sub(b, 1)), b)


def less(a: Operand, b: Operand) -> Expr:
    return binary("<", a, b)


def equal(a: Operand, b: Operand) -> Expr:
    return binary("==", a, b)
