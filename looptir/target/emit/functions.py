"""C++ for the operations whose meaning in the IR differs from that of C++'s own operators."""

from __future__ import annotations

from dataclasses import replace

from looptir.ir.dtype import ELEMENT_TYPES, FLOAT32, DType
from looptir.ir.lowered.helper import Helper
from looptir.ir.lowered.kernel import (
    COARSE_FUNCTIONS,
    FAST_DIVIDE,
    FAST_EXP2,
    IN_BOUNDS,
    INDEX_BITS,
    NO_ERROR,
)
from looptir.target.emit.narrow_floats import (
    DEVICE,
    NAMES,
    PTX_NAMES,
    narrow_helper,
    one_instruction,
    widen_helper,
    with_ptx,
)

C_TYPES: dict[str, str] = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
    **{str(dtype): name for dtype, name in NAMES.items()},
}
# The IR's name, then that of C's function on doubles.
C_MATH = {
    **{op: op for op in ("exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "pow", "fma")},
    **{op: op for op in ("sin", "cos", "tan", "atan", "tanh", "erf", "floor", "ceil", "trunc")},
    **{op: op for op in ("asin", "acos", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh")},
    **{op: op for op in ("exp10", "expm1", "cbrt", "hypot", "erfc", "lgamma", "tgamma")},
    **{op: op for op in ("copysign", "nextafter", "ldexp", "remainder")},
    "round": "rint",
    "abs": "fabs",
    "truncmod": "fmod",
}


def _generic(name: str, parameters: str, body: str, result: str = "T") -> Helper:
    head = f"template <typename T>\n{DEVICE} {result} {name}({parameters})"
    return Helper(name, f"{head} {{{body}\n}}" if "\n" in body else f"{head} {{ {body} }}")


def _wrapping(name: str, op: str) -> Helper:
    # Signed overflow is undefined in C++. The compiler drops the upper bits that T does not keep.
    return _generic(f"wrapping_{name}", "T a, T b", f"return (T)((unsigned long long)a {op} b);")


INTEGER_OPERATIONS = {
    "+": _wrapping("add", "+"),
    "-": _wrapping("sub", "-"),
    "*": _wrapping("mul", "*"),
    "//": _generic(
        "floor_div",
        "T a, T b",
        """
  if (b == 0 || b == -1) return (T)((unsigned long long)a * b);
  return a / b - (a % b != 0 && (a ^ b) < 0);""",
    ),
    "%": _generic(
        "floor_mod",
        "T a, T b",
        """
  if (b == 0 || b == -1) return 0;
  const T rest = a % b;
  return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;""",
    ),
    "truncdiv": _generic(
        "trunc_div",
        "T a, T b",
        "\n  return b == 0 || b == -1 ? (T)((unsigned long long)a * b) : a / b;",
    ),
    "truncmod": _generic("trunc_mod", "T a, T b", "return b == 0 || b == -1 ? 0 : a % b;"),
    "<<": _generic(
        "shift_left",
        "T a, T count",
        """
  if ((unsigned long long)count >= 8 * sizeof(T)) return 0;
  return (T)((unsigned long long)a << count);""",
    ),
    ">>": _generic(
        "shift_right",
        "T a, T count",
        """
  if ((unsigned long long)count < 8 * sizeof(T)) return a >> count;
  return a >> (8 * sizeof(T) - 1) >> 1;""",
    ),
    "min": _generic("minimum", "T a, T b", "return a < b ? a : b;"),
    "max": _generic("maximum", "T a, T b", "return a > b ? a : b;"),
}
UNSIGNED_DIV = _generic("unsigned_div", "T a, T b", "return b ? a / b : 0;")
UNSIGNED_MOD = _generic("unsigned_mod", "T a, T b", "return b ? a % b : 0;")
ABSOLUTE = _generic("absolute", "T x", "return x < 0 ? (T)(0ULL - x) : x;")

IS_NAN = _generic("is_nan", "T x", "return x != x;", "bool")
INFINITY = Helper(
    "infinity", f"{DEVICE} float infinity() {{ return __builtin_bit_cast(float, 0x7f800000); }}"
)
IS_INF = replace(
    _generic("is_inf", "T x", "return (x == infinity()) | (x == -infinity());", "bool"),
    needs=(INFINITY,),
)
QUIET_NAN = Helper(
    "quiet_nan", f"{DEVICE} float quiet_nan() {{ return __builtin_bit_cast(float, 0x7fc00000); }}"
)
BIT_CAST = Helper(
    "bit_cast",
    "template <typename To, typename From>\n"
    f"{DEVICE} To bit_cast(From x) {{ return __builtin_bit_cast(To, x); }}",
)

_IN_BOUNDS = f"""\
{DEVICE} bool {IN_BOUNDS}(long long index, long long extent, long long* error, int check) {{
  if ((unsigned long long)index < (unsigned long long)extent) return true;
  const long long most = (1LL << {INDEX_BITS - 1}) - 1;
  const long long shown = index > most ? most : index < -most ? -most : index;
  if (!*error) *error = (long long)check << {INDEX_BITS} | (shown & (2 * most + 1));
  return false;
}}"""
# Any number of threads may report at once, and the simulator must not take that for a race.
UNWATCHED = "static inline __attribute__((no_sanitize_thread))"
_NO_ERROR = f"""\
// A skipped access could keep a loop from ending. The word is far away, so it is seldom read.
{DEVICE} bool {NO_ERROR}(unsigned* turns, const volatile long long* error) {{
  return ++*turns % 1024 || !*error;
}}"""
CHECKS = {
    name: Helper(name, text, text.replace(DEVICE, UNWATCHED))
    for name, text in ((IN_BOUNDS, _IN_BOUNDS), (NO_ERROR, _NO_ERROR))
}
_PRINT = "#define print_line(...) "
_DPRINTF = 'extern "C" int dprintf(int, const char*, ...);\n'
# By whether it is for a GPU. The simulator's engine keeps its standard output to itself.
PRINT_LINE = {
    True: Helper(
        "print_line", f"{_PRINT}printf(__VA_ARGS__)", f"{_DPRINTF}{_PRINT}dprintf(2, __VA_ARGS__)"
    ),
    False: Helper("print_line", f"{_DPRINTF}{_PRINT}dprintf(1, __VA_ARGS__)"),
}
ODD_FLOAT = Helper(
    "odd_float",
    f"""\
// An inexact result gets an odd last bit, so that a second, coarser rounding is still right.
{DEVICE} float odd_float(double x) {{
  const float nearest = (float)x;
  unsigned bits = __builtin_bit_cast(unsigned, nearest);
  if (x == x && nearest != x && bits % 2 == 0) bits += (x > nearest) == (x > 0) ? 1 : -1;
  return __builtin_bit_cast(float, bits);
}}""",
)
ODD_DOUBLE = _generic(
    "odd_double",
    "T x",
    """
  const T low = x & 0xfff;  // Past 2**53, only whether these bits are all zero can matter.
  return (x >> 53) + 1ULL > 1 && low ? (double)(x - low + 0x800) : (double)x;""",
    "double",
)


def _saturating_cast(dtype: DType) -> Helper:
    c_type = C_TYPES[dtype]
    highest = f"{dtype.highest}{'ULL' if dtype.highest >= 1 << 63 else ''}"
    lowest = f"{dtype.lowest + 1} - 1" if dtype.lowest == -(1 << 63) else f"{dtype.lowest}"
    body = f"""
  if (x != x) return 0;
  if (x <= (T){dtype.lowest}.0) return {lowest};
  if (x >= (T){dtype.highest}.0) return {highest};
  return ({c_type})x;"""
    return _generic(f"to_{dtype}", "T x", body, c_type)


SATURATING_CASTS = {dtype: _saturating_cast(dtype) for dtype in ELEMENT_TYPES if dtype.is_integer}


def _coarse(op: str) -> Helper:
    """The simulator computes it exactly."""
    name, instruction = f"fast_{op}", "lg2" if op == "log2" else op
    exact = "1 / __builtin_sqrtf(x)" if op == "rsqrt" else f"__builtin_{op}f(x)"
    ptx = one_instruction(f"{instruction}.approx.f32", "float", "x", "ff")
    return with_ptx(name, f"float {name}(float x)", ptx, f"\n  return {exact};")


APPROXIMATIONS = {
    **{f"fast_{op}": _coarse(op) for op in COARSE_FUNCTIONS},
    FAST_EXP2: with_ptx(
        FAST_EXP2,
        f"float {FAST_EXP2}(float x)",
        one_instruction("ex2.approx.ftz.f32", "float", "x", "ff"),
        "\n  return x < -126 ? 0 : __builtin_exp2f(x);",
    ),
    FAST_DIVIDE: with_ptx(
        FAST_DIVIDE,
        f"float {FAST_DIVIDE}(float a, float b)",
        one_instruction("div.full.f32", "float", "ab", "ff"),
        "\n  return a / b;",
    ),
}


def float_extremum(op: str, dtype: DType) -> Helper:
    """`min` or `max` of float32 or float64: NaN wins, and -0 is below +0."""
    name, c_type = f"{op}imum", C_TYPES[dtype]
    bits = "unsigned" if dtype == FLOAT32 else "unsigned long long"
    beats, merge = ("<", "|") if op == "min" else (">", "&")
    portable = f"""
  const auto x = __builtin_bit_cast({bits}, a), y = __builtin_bit_cast({bits}, b);
  if (a == b) return __builtin_bit_cast({c_type}, x {merge} y);  // Zeros may differ in sign.
  return a {beats} b || a != a ? a : b;"""
    ptx = one_instruction(f"{op}.NaN.f32", c_type, "ab", "ff") if dtype == FLOAT32 else None
    return with_ptx(name, f"{c_type} {name}({c_type} a, {c_type} b)", ptx, portable)


def narrow_extremum(op: str, dtype: DType, fp8_cvt: bool = False) -> Helper:
    """`min` or `max` below 32 bits. It picks an operand: converting back could saturate."""
    name, wide = NAMES[dtype], float_extremum(op, FLOAT32)
    head = f"{name} {wide.name}({name} a, {name} b)"
    portable = f"""
  const float x = to_float(a), best = {wide.name}(x, to_float(b));
  return x != x || __builtin_bit_cast(int, x) == __builtin_bit_cast(int, best) ? a : b;"""
    suffix = PTX_NAMES.get(dtype)
    ptx = suffix and one_instruction(f"{op}.NaN.{suffix}", name, "ab", "hh")
    return with_ptx(wide.name, head, ptx, portable, widen_helper(dtype, fp8_cvt), wide)


def narrow_fma(dtype: DType, fp8_cvt: bool = False) -> Helper:
    """`a * b + c` below 32 bits, rounded once."""
    name = NAMES[dtype]
    head = f"{name} multiply_add({name} a, {name} b, {name} c)"
    portable = f"""
  const double product = (double)to_float(a) * to_float(b), term = to_float(c);
  const double sum = product + term, kept = sum - product;
  const double error = (product - (sum - kept)) + (term - kept);
  long long bits = __builtin_bit_cast(long long, sum);
  if ((error < 0 || error > 0) && bits % 2 == 0) bits += (error > 0) == (sum > 0) ? 1 : -1;
  return to_{name}(odd_float(__builtin_bit_cast(double, bits)));"""
    needs = (widen_helper(dtype, fp8_cvt), narrow_helper(dtype, fp8_cvt), ODD_FLOAT)
    suffix = PTX_NAMES.get(dtype)
    ptx = suffix and one_instruction(f"fma.rn.{suffix}", name, "abc", "hh", two_lines=True)
    return with_ptx("multiply_add", head, ptx, portable, *needs)


def math_function(op: str, dtype: DType) -> Helper:
    """A function of C's library. NVRTC declares them all, and host compilers have built-ins."""
    name = C_MATH[op] + ("f" if dtype == FLOAT32 else "")
    simulated = f"#define {name}(...) __builtin_{name}(__VA_ARGS__)"
    return Helper(name, f"// {name} comes with CUDA.", simulated)


def composite_function(op: str, dtype: DType) -> Helper:
    """`rsqrt` or `sigmoid`."""
    inner = math_function("sqrt" if op == "rsqrt" else "exp", dtype)
    name, value = {
        "rsqrt": ("inverse_sqrt", f"1 / {inner.name}(x)"),
        "sigmoid": ("sigmoid", f"1 / (1 + {inner.name}(-x))"),
    }[op]
    c_type = C_TYPES[dtype]
    source = f"{DEVICE} {c_type} {name}({c_type} x) {{ return {value}; }}"
    return Helper(name, source, needs=(inner,))


def scale_by_power(dtype: DType) -> Helper:
    """`ldexp`, whose exponent the IR gives as a float."""
    inner, c_type = math_function("ldexp", dtype), C_TYPES[dtype]
    head = f"{DEVICE} {c_type} scale_by_power({c_type} x, {c_type} n)"
    body = f"return {inner.name}(x, n < -4096 ? -4096 : n < 4096 ? (int)n : 4096);"
    return Helper("scale_by_power", f"{head} {{\n  {body}\n}}", needs=(inner,))


def float_division(op: str, dtype: DType) -> Helper:
    """`floordiv` or `floormod`, by NumPy's steps. They start from `fmod`, which is exact."""
    fmod, floor = math_function("truncmod", dtype), math_function("floor", dtype)
    c_type = C_TYPES[dtype]
    if op == "floormod":
        name, needs = "floor_mod", [fmod]
        body = f"""
  const {c_type} rest = {fmod.name}(a, b), zero = 0;
  if (rest == 0) return b < 0 ? -zero : zero;
  return (rest < 0) != (b < 0) ? rest + b : rest;"""
    else:
        name, needs = "floor_div", [fmod, floor]
        body = f"""
  if (b == 0) return a / b;
  const {c_type} rest = {fmod.name}(a, b);
  const {c_type} near = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  if (near == 0) return a / b * 0;
  const {c_type} whole = {floor.name}(near);
  return near - whole > 0.5f ? whole + 1 : whole;"""
    source = f"{DEVICE} {c_type} {name}({c_type} a, {c_type} b) {{{body}\n}}"
    return Helper(name, source, needs=tuple(needs))


_FIXED = (
    *INTEGER_OPERATIONS.values(),
    *SATURATING_CASTS.values(),
    *APPROXIMATIONS.values(),
    *(UNSIGNED_DIV, UNSIGNED_MOD, ABSOLUTE, IS_NAN, IS_INF, INFINITY, QUIET_NAN),
    *(BIT_CAST, ODD_FLOAT, ODD_DOUBLE),
)
# Whatever an expression may come to mention, and so no variable may be called.
FUNCTION_NAMES = frozenset(
    {helper.name for helper in _FIXED}
    | {name + suffix for name in C_MATH.values() for suffix in ("", "f")}
    | {prefix + name for name in NAMES.values() for prefix in ("", "to_")}
    | {*CHECKS, "print_line", "printf", "dprintf"}
    | {"to_float", "inverse_sqrt", "sigmoid", "scale_by_power", "multiply_add"}
)
