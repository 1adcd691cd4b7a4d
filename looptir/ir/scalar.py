"""What every operator means, on Python numbers. The back ends are tested against this file."""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from looptir.ir.dtype import BOOL, FLOAT16, FLOAT32, FLOAT64, DType, Number
from looptir.ir.errors import ArgumentError
from looptir.ir.expr import Binary, BinaryOp, Call, Cast, Const, Expr, Select, Var

Function = Callable[..., Any]

COMPARE: dict[str, Function] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
ATOMIC_OPERATORS: dict[str, BinaryOp] = {
    "atomic_add": "+",
    "atomic_min": "min",
    "atomic_max": "max",
    "atomic_and": "&",
    "atomic_or": "|",
    "atomic_xor": "^",
}
EXCHANGE, COMPARE_AND_SWAP = "atomic_exch", "atomic_cas"


def evaluate(expr: Expr, values: Mapping[Var, Number]) -> Number:
    """The value of an expression that loads nothing."""
    result: Number
    match expr:
        case Const(value):
            result = value
        case Var(name):
            if expr not in values:
                raise ArgumentError(f"the value of `{name}` is not known")
            result = values[expr]
        case Binary("and", a, b):
            result = evaluate(a, values) and evaluate(b, values)
        case Binary("or", a, b):
            result = evaluate(a, values) or evaluate(b, values)
        case Binary(op, a, b):
            result = binary_function(op, b.dtype)(evaluate(a, values), evaluate(b, values))
        case Cast(dtype, operand):
            result = dtype.convert(evaluate(operand, values))
        case Select(condition, if_true, if_false):
            result = evaluate(if_true if evaluate(condition, values) else if_false, values)
        case Call(op, args, dtype) if args:
            function = call_function(op, args[0].dtype, dtype)
            result = function(*(evaluate(arg, values) for arg in args))
        case _:
            raise ArgumentError(f"`{expr}` has no value until the program runs")
    return result


@functools.cache
def rounder(dtype: DType) -> Callable[[float], float]:
    """`dtype.convert` from one float to another, but faster where the host knows the format."""
    if dtype == FLOAT64:
        return float
    if dtype not in (FLOAT16, FLOAT32):
        return dtype.convert
    packing = struct.Struct("<e" if dtype == FLOAT16 else "<f")
    pack, unpack = packing.pack, packing.unpack

    def round_float(value: float) -> float:
        try:
            return unpack(pack(value))[0]  # type: ignore[no-any-return]
        except OverflowError:
            return math.copysign(math.inf, value)

    return round_float


@functools.cache
def binary_function(op: str, dtype: DType) -> Function:
    """A binary operator on operands of `dtype`. It leaves short-circuiting to the caller."""
    if op in COMPARE:
        return COMPARE[op]
    if dtype.is_float:
        if op in ("min", "max"):
            return _float_min if op == "min" else _float_max
        exact, round_float = _ON_FLOATS[op], rounder(dtype)
        return lambda a, b: round_float(exact(a, b))
    if op in _NEVER_OVERFLOW:
        return _NEVER_OVERFLOW[op]
    bits, wrap = dtype.bits, dtype.convert
    if op == "<<":
        return lambda a, b: wrap(a << b) if 0 <= b < bits else 0
    if op == ">>":
        return lambda a, b: a >> (b if 0 <= b < bits else bits)
    unbounded, lowest, highest = _ON_INTEGERS[op], dtype.lowest, dtype.highest

    def wrapping(a: int, b: int) -> Number:
        result: int = unbounded(a, b)
        return result if lowest <= result <= highest else wrap(result)

    return wrapping


@functools.cache
def call_function(op: str, operand: DType, result: DType) -> Function:
    """A built-in function from arguments of dtype `operand` to a value of dtype `result`."""
    if op == "reinterpret":
        encode, decode = encoder(operand), decoder(result)
        return lambda value: decode(encode(value))
    if op == "fma":
        return functools.partial(_fma, result)
    if op in ATOMIC_OPERATORS:
        return binary_function(ATOMIC_OPERATORS[op], result)
    if op in _ON_BITS:
        on_bits = _ON_BITS[op]
        return lambda value: result.convert(on_bits(value % (1 << result.bits), result.bits))
    if op == "mulhi":
        return lambda a, b: a * b >> result.bits
    if op == "nextafter":
        kind = result.to_numpy().type
        return np.errstate(all="ignore")(lambda a, b: float(np.nextafter(kind(a), kind(b))))
    if op in _EXACT:
        exact = _EXACT[op]
        if result.is_float or result == BOOL:
            return exact
        return lambda *args: result.convert(exact(*args))
    if op not in _MATHS:
        raise ArgumentError(f"`{op}` has no value outside a kernel")
    function, round_float = _MATHS[op], rounder(result)
    working = FLOAT32 if result.bits < 32 else result
    round_first = rounder(working)
    if op == "floordiv":  # A large quotient depends on how each step is rounded.
        function = functools.partial(function, dtype=working.to_numpy())

    def rounded(*args: float) -> float:
        with np.errstate(all="ignore"):
            return round_float(round_first(float(function(*args))))

    return rounded


@functools.cache
def decoder(dtype: DType) -> Callable[[int], Number]:
    """From a value's bits, as an unsigned integer, to the value."""
    if not dtype.is_float:
        return dtype.convert
    if dtype.bits < 32:
        patterns = np.arange(1 << dtype.bits, dtype=f"uint{dtype.bits}")
        with np.errstate(invalid="ignore"):
            table: list[float] = patterns.view(dtype.to_numpy()).astype("float64").tolist()
        return table.__getitem__
    unpack = struct.Struct("<f" if dtype == FLOAT32 else "<d").unpack
    return lambda bits: unpack(bits.to_bytes(dtype.bytes, "little"))[0]


@functools.cache
def encoder(dtype: DType) -> Callable[[Any], int]:
    """The inverse of `decoder`. A NaN below 32 bits keeps its sign but not its payload."""
    if not dtype.is_float:
        return lambda value: value % (1 << dtype.bits)
    if dtype.bits >= 32:
        pack = struct.Struct("<f" if dtype == FLOAT32 else "<d").pack
        return lambda value: int.from_bytes(pack(value), "little")
    sign, decode = 1 << dtype.bits - 1, decoder(dtype)
    magnitudes = {decode(bits): bits for bits in range(sign)}
    nan = int(np.array(math.nan, dtype.to_numpy()).view(f"uint{dtype.bits}")) % sign

    def encode(value: float) -> int:
        magnitude = magnitudes[abs(value)] if value == value else nan
        return magnitude | sign if math.copysign(1, value) < 0 else magnitude

    return encode


def _truncdiv(a: int, b: int) -> int:
    if b == 0:
        return 0
    quotient = abs(a) // abs(b)
    return quotient if (a < 0) == (b < 0) else -quotient


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _float_min(a: float, b: float) -> float:
    if a == b:  # Of the two zeros, the negative one is the lesser.
        return a if math.copysign(1, a) < 0 else b
    return a if a < b or a != a else b


def _float_max(a: float, b: float) -> float:
    return -_float_min(-a, -b)


def _fma(dtype: DType, a: float, b: float, c: float) -> Number:
    if not (math.isfinite(a) and math.isfinite(b)):
        return dtype.convert(a * b + c)
    if not math.isfinite(c):
        return dtype.convert(c)
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    if exact == 0:
        return a * b + c  # The hardware knows the sign of a zero.
    try:
        nearest = float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
    if dtype != FLOAT64 and nearest != exact and encoder(FLOAT64)(nearest) % 2 == 0:
        # Rounding to odd first makes the second rounding the correct one.
        nearest = math.nextafter(nearest, math.inf if exact > nearest else -math.inf)
    return dtype.convert(nearest)


def _raster(position: int, rows: int, columns: int, group: int) -> tuple[int, int]:
    """Tiles are visited column by column, in bands of `group` rows; the last band may be short."""
    floordiv, floormod = _ON_INTEGERS["//"], _NEVER_OVERFLOW["%"]
    first = floordiv(position, group * columns) * group
    height = min(group, rows - first)
    rest = floormod(position, group * columns)
    return first + floormod(rest, height), floordiv(rest, height)


def _philox(key: int, upper: int, lower: int, word: int) -> int:
    (k1, k0), (d, c), (b, a) = (divmod(half, 1 << 32) for half in (key, upper, lower))
    for _ in range(10):
        (high0, low0), (high1, low1) = (
            divmod(x, 1 << 32) for x in (0xD2511F53 * a, 0xCD9E8D57 * c)
        )
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % (1 << 32), (k1 + 0xBB67AE85) % (1 << 32)
    return (a, b, c, d)[word % 4]


def _or_else(function: Function, special: Function) -> Function:
    """`special` gives C's result where Python's `math` raises."""

    def total(*args: float) -> Any:
        try:
            return function(*args)
        except (ValueError, OverflowError):
            return special(*args)

    return total


_ON_BITS: dict[str, Callable[[int, int], int]] = {
    "popcount": lambda value, _: value.bit_count(),
    "clz": lambda value, bits: bits - value.bit_length(),
    "ctz": lambda value, bits: (value & -value).bit_length() - 1 if value else bits,
    "bit_reverse": lambda value, bits: int(f"{value:0{bits}b}"[::-1], 2),
}
_ON_FLOATS: dict[str, Function] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
}
_ON_INTEGERS: dict[str, Function] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,
    "truncdiv": _truncdiv,
}
_NEVER_OVERFLOW: dict[str, Function] = {
    "%": lambda a, b: a % b if b else 0,
    "truncmod": lambda a, b: a - _truncdiv(a, b) * b if b else 0,
    "min": min,
    "max": max,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "and": operator.and_,
    "or": operator.or_,
}
_EXACT: dict[str, Function] = {
    "neg": operator.neg,
    "abs": lambda value: value if isinstance(value, bool) else abs(value),
    "not": operator.not_,
    "~": operator.invert,
    "isnan": math.isnan,
    "isinf": math.isinf,
    "philox": _philox,
    EXCHANGE: lambda _, new: new,
    COMPARE_AND_SWAP: lambda old, expected, new: new if old == expected else old,
    "raster_row": lambda *args: _raster(*args)[0],
    "raster_col": lambda *args: _raster(*args)[1],
    "zigzag": lambda position, count: position // 2 if position % 2 else count - 1 - position // 2,
}
# NumPy gives infinities and NaNs where `math` would raise.
_MATHS: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("sqrt", "sin", "cos", "tan", "tanh")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "expm1", "cbrt", "hypot", "copysign")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "sinh", "cosh", "tanh")},
    "atan2": math.atan2,
    "exp10": lambda value: np.power(10.0, value),
    "erfc": math.erfc,
    "lgamma": _or_else(math.lgamma, lambda _: math.inf),
    "tgamma": _or_else(math.gamma, lambda x: math.nan if x <= -1 else math.copysign(math.inf, x)),
    "remainder": _or_else(math.remainder, lambda *_: math.nan),
    "ldexp": lambda value, power: np.ldexp(value, int(max(-4096, min(4096, power)))),
    "round": np.rint,
    "atan": math.atan,
    "erf": math.erf,
    "pow": np.power,
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    "truncmod": np.fmod,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "sigmoid": lambda value: 1 / (1 + np.exp(-value)),
}
