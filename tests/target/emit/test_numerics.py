"""Every operator and cast, on every dtype and back end, against the IR's own definition."""

import functools
import itertools
import math

import numpy as np
import pytest

from looptir.ir import make
from looptir.ir.dtype import BOOL, ELEMENT_TYPES, FLOAT32, FLOAT64, INT32, INT64, as_dtype
from looptir.ir.expr import COMPARISONS, Binary, Const, Var
from looptir.ir.scalar import evaluate
from looptir.ir.stmt import Let, Store, seq
from tests.support.backends import ALL_TARGETS
from tests.support.programs import build_program, flat, for_each, program_of, run_map

every_target = pytest.mark.parametrize("target", ALL_TARGETS)
INTEGERS = [dtype for dtype in ELEMENT_TYPES if dtype.is_integer]
FLOATS = [dtype for dtype in ELEMENT_TYPES if dtype.is_float]
NARROW_FLOATS = [dtype for dtype in FLOATS if dtype.bits < 32]
INTEGER_OPS = ["+", "-", "*", "//", "%", "truncdiv", "truncmod", "min", "max"]
INTEGER_OPS += ["<<", ">>", "&", "|", "^"]
EXACT_CALLS = ["abs", "isnan", "isinf", "floor", "ceil", "trunc", "round", "sqrt"]


def every_value(dtype):
    return np.arange(1 << dtype.bits, dtype=f"uint{dtype.bits}").view(dtype.to_numpy())


def as_array(values, dtype):
    return np.array([dtype.convert(value) for value in values], dtype.to_numpy())


def as_numbers(array):
    with np.errstate(invalid="ignore"):
        return (array.astype("float64") if as_dtype(array.dtype).is_float else array).tolist()


def edge_values(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        small = [0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, 100, 1 << dtype.bits // 2]
        large = [dtype.highest, dtype.highest - 1, dtype.lowest, dtype.lowest + 1]
        return as_array([*small, *(-value for value in small[1:]), *large], dtype)
    normal = 2.0**dtype.float_format.min_exponent
    epsilon = 2.0**-dtype.float_format.mantissa_bits
    sizes = [0, normal * epsilon, normal, 0.5, 1, 1 + epsilon, 1.5, 2.5, 3, dtype.highest, math.inf]
    values = [sign * float(size) for size in sizes for sign in (1, -1)]
    return np.array([*values, math.nan], "float64").astype(dtype.to_numpy())


def random_values(dtype, count, seed=0):
    bits = np.random.default_rng(seed).integers(0, 256, count * dtype.bytes, "uint8")
    return bits % 2 == 1 if dtype == BOOL else bits.view(dtype.to_numpy())


def operands(dtype, arity, random=300):
    """Every combination of edge values, then random bits."""
    edges = edge_values(dtype)
    picks = np.array(list(itertools.product(range(len(edges)), repeat=arity))).T
    return [
        np.concatenate([edges[pick], random_values(dtype, random, seed)])
        for seed, pick in enumerate(picks)
    ]


def expected_of(inputs, compute):
    names = [Var(f"x{n}", as_dtype(array.dtype)) for n, array in enumerate(inputs)]
    rows = [
        dict(zip(names, row, strict=True)) for row in zip(*map(as_numbers, inputs), strict=True)
    ]
    return [(expr, [evaluate(expr, row) for row in rows]) for expr in compute(*names)]


def assert_same(actual, expected, inputs, label):
    """`repr` tells the zeros apart and equates NaNs."""
    for place, (got, wanted) in enumerate(zip(as_numbers(actual), expected, strict=True)):
        if (got != wanted or got == 0) and repr(got) != repr(type(got)(wanted)):
            pytest.fail(f"{label} of {[array[place] for array in inputs]} is {got}, not {wanted}")


def check(inputs, compute, target):
    outputs = run_map(inputs, compute, target)
    for actual, (expr, expected) in zip(outputs, expected_of(inputs, compute), strict=True):
        assert_same(actual, expected, inputs, f"{expr} in {inputs[0].dtype}")


@every_target
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators(dtype, target):
    def compute(a, b):
        constants = [Const(dtype.convert(value), dtype) for value in (3, 8, -1, dtype.lowest)]
        unary = [make.negate(a), make.call("abs", a), make.call("~", a)]
        by_constant = [Binary(op, a, c) for op in INTEGER_OPS for c in constants]
        # A compiler that took overflow to be impossible would fold these.
        one = Const(1, dtype)
        overflows = [make.less(a, make.add(a, one)), make.floordiv(make.mul(a, 4), 2)]
        binary = [Binary(op, a, b) for op in (*INTEGER_OPS, *COMPARISONS)]
        return [*binary, *unary, *by_constant, *overflows]

    check(operands(dtype, 2, random=60), compute, target)


@every_target
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_operators(dtype, target):
    def compute(a, b, c):
        binary = [Binary(op, a, b) for op in ("+", "-", "*", "/", "min", "max", *COMPARISONS)]
        unary = [make.negate(a), *(make.call(op, a) for op in EXACT_CALLS)]
        unfused = make.add(make.mul(a, b), c)
        return [*binary, *unary, unfused, make.call("fma", a, b, c), make.floormod(a, b)]

    a, b = operands(dtype, 2)
    near_one = np.random.default_rng(0).uniform(-2, 2, (3, 300)).astype(dtype.to_numpy())
    c = np.random.default_rng(1).permutation(a)
    check([np.concatenate(pair) for pair in zip((a, b, c), near_one, strict=True)], compute, target)


@every_target
@pytest.mark.parametrize("dtype", ["int8", "uint8", "float8_e4m3fn", "float8_e5m2"])
def test_every_pair_of_bytes(dtype, target):
    dtype = as_dtype(dtype)
    a, b = (axis.ravel() for axis in np.meshgrid(every_value(dtype), every_value(dtype)))
    ops = {"+": np.add, "-": np.subtract, "*": np.multiply}
    ops |= {"/": np.divide} if dtype.is_float else {"//": np.floor_divide, "%": np.mod}
    outputs = run_map([a, b], lambda x, y: [Binary(op, x, y) for op in ops], target)
    wide = "float64" if dtype.is_float else "int64"
    for actual, function in zip(outputs, ops.values(), strict=True):
        with np.errstate(all="ignore"):
            exact = function(a.astype(wide), b.astype(wide))
        exact = exact.clip(dtype.lowest, dtype.highest) if dtype.is_float else exact
        np.testing.assert_array_equal(actual.astype(wide), exact.astype(a.dtype).astype(wide))


@every_target
def test_fma_of_narrow_floats_rounds_once(target):
    """The product is a tie, and the addend is too small for even a double to keep."""
    a, b, c = (
        as_array(v, as_dtype("bfloat16")) for v in ([3] * 2, [1 + 2**-7] * 2, [1e-30, -1e-30])
    )
    (result,) = run_map([a, b, c], lambda *args: [make.call("fma", *args)], target)
    assert as_numbers(result) == [3 + 2**-5, 3 + 2**-6]


@every_target
def test_bool_operators(target):
    def compute(a, b):
        binary = [Binary(op, a, b) for op in ("and", "or", "&", "|", "^", *COMPARISONS)]
        nested = make.binary("and", make.binary("or", a, b), make.logical_not(a))
        return [*binary, nested, make.add(a, b), make.select(make.select(a, b, a), 3, 4)]

    check(operands(BOOL, 2, random=0), compute, target)


@functools.cache
def cast_inputs(dtype):
    """Edges, and values at and just beside the ties of every narrower type."""
    if dtype.bits == 8:
        return edge_values(dtype) if dtype == BOOL else every_value(dtype)
    precisions = [other.float_format.mantissa_bits + 1 for other in FLOATS]
    if dtype.is_integer:
        ties = [
            (1 << top) + (odd << top - precision)
            for top in (13, 14, 25, 30, 31, 52, 53, 54, 62, 63)
            for precision in precisions
            for odd in (1, 3)
            if precision <= top < dtype.bits
        ]
        near = as_array([s * (tie + d) for tie in ties for d in (-1, 0, 1) for s in (1, -1)], dtype)
    else:
        ties = [1 + odd * 2.0**-precision for precision in precisions for odd in (1, 3)]
        ties += [odd * 2.0**power for power in (-10, -17, -25, -134, -150) for odd in (1, 3)]
        ties += [2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64)]
        ties += [464, 61440, 65520, float.fromhex("0x1.ffp127"), float.fromhex("0x1.ffffffp127")]
        step = 2.0**-dtype.float_format.mantissa_bits
        beside = [s * tie * (1 + d * step) for tie in ties for d in (-1, 0, 1) for s in (1, -1)]
        near = as_array(beside, dtype)
    return np.concatenate([edge_values(dtype), near, random_values(dtype, 200)])


@every_target
@pytest.mark.parametrize("source", ELEMENT_TYPES)
def test_casts_between_all_dtypes(source, target):
    check([cast_inputs(source)], lambda x: [make.cast(d, x) for d in ELEMENT_TYPES], target)


@every_target
def test_every_narrow_float_and_every_tie_between_two(target):
    inputs = []
    for dtype in NARROW_FLOATS:
        with np.errstate(invalid="ignore"):
            values = every_value(dtype).astype("float32")
        (widened,) = run_map([every_value(dtype)], lambda x: [make.cast(FLOAT32, x)], target)
        assert_same(widened, as_numbers(values), [values], f"widening {dtype}")
        finite = np.unique(values[np.isfinite(values)]).astype("float64")
        ties = ((finite[1:] + finite[:-1]) / 2).astype("float32")
        inputs += [values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]
    x = np.concatenate(inputs)
    outputs = run_map([x], lambda x: [make.cast(dtype, x) for dtype in NARROW_FLOATS], target)
    for dtype, actual in zip(NARROW_FLOATS, outputs, strict=True):
        with np.errstate(all="ignore"):
            clamped = x.clip(dtype.lowest, dtype.highest) if dtype.is_fp8 else x
            expected = clamped.astype(dtype.to_numpy())
        bits, nan = f"uint{dtype.bits}", np.isnan(x)
        np.testing.assert_array_equal(actual.view(bits)[~nan], expected.view(bits)[~nan])
        assert all(map(math.isnan, as_numbers(actual[nan])))


def test_fp8_needs_no_fp8_hardware():
    x = np.array([0.3, -1e9, 2**-9, np.nan], "float32")

    def compute(x):
        return [make.cast(FLOAT32, make.cast(as_dtype(name), x)) for name in ("e4m3", "e5m2")]

    check([x], compute, "cuda-sim -arch=sm_80")


@every_target
def test_literals_are_exact(target):
    pairs = [(dtype, as_numbers(edge_values(dtype))) for dtype in ELEMENT_TYPES]
    pairs += [(dtype, as_numbers(random_values(dtype, 40))) for dtype in (FLOAT32, FLOAT64)]
    literals = [[make.const(value, dtype) for value in values] for dtype, values in pairs]
    buffers = [flat("out", len(row), row[0].dtype) for row in literals]
    stores = [
        Store(buffer, (Const(place),), literal)
        for buffer, row in zip(buffers, literals, strict=True)
        for place, literal in enumerate(row)
    ]
    program = program_of(buffers, for_each(buffers, 1, lambda _: seq(stores), target))
    outputs = [np.ones(len(row), row[0].dtype.to_numpy()) for row in literals]
    build_program(program, target)(*outputs)
    for actual, row in zip(outputs, literals, strict=True):
        assert_same(actual, [literal.value for literal in row], [actual], "a literal")


@every_target
def test_reinterpret_keeps_every_bit(target):
    def compute(x):
        as_floats = [make.reinterpret(as_dtype(name), x) for name in ("float16", "bfloat16")]
        return [*as_floats, *(make.reinterpret(as_dtype("int16"), value) for value in as_floats)]

    bits = every_value(as_dtype("uint16"))[::7].copy()
    for output in run_map([bits], compute, target):
        np.testing.assert_array_equal(output.view("uint16"), bits)


@every_target
@pytest.mark.parametrize(
    ("dtype", "rtol"), [("float16", 1e-3), ("float32", 1e-6), ("float64", 2e-15)]
)
def test_transcendental_functions_are_close(dtype, rtol, target):
    def compute(x, y):
        names = sorted(name for name, count in make.FLOAT_FUNCTIONS.items() if count == 1)
        names.remove("lgamma")  # It cancels near its zeros, so test_library.py gives it a floor.
        return [make.call("pow", x, y), *(make.call(name, x) for name in names)]

    inputs = list(np.random.default_rng(0).uniform(-4, 4, (2, 100)).astype(dtype))
    outputs = run_map(inputs, compute, target)
    for actual, (expr, expected) in zip(outputs, expected_of(inputs, compute), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=rtol, err_msg=str(expr))


def random_expression(rng, leaves, depth):
    dtype = INTEGERS[rng.integers(len(INTEGERS))]
    if depth == 0:
        if rng.random() < 0.4:
            return Const(dtype.convert(int(rng.choice([-5, -1, 1, 2, 3, 31, 1 << 30]))), dtype)
        return leaves[rng.integers(len(leaves))]
    a, b, c = (random_expression(rng, leaves, rng.integers(depth)) for _ in range(3))
    match rng.integers(8):
        case 0:
            return make.select(make.binary(rng.choice(COMPARISONS), a, b), b, make.cast(b.dtype, c))
        case 1:
            return make.negate(a)
        case 2:
            return make.cast(dtype, a)
    return make.binary(str(rng.choice(INTEGER_OPS)), a, make.cast(a.dtype, b))


@every_target
def test_random_expressions_of_a_bounded_index(target):
    """What is known of the index's range decides between operators and helpers."""
    size, rng = 70, np.random.default_rng(0)
    i = Var("i", INT32)
    leaves = [i, make.sub(i, 35), make.cast(INT64, i), make.mul(i, 30_000_000)]
    exprs = [make.cast(INT64, random_expression(rng, leaves, 5)) for _ in range(250)]
    out = flat("out", size * len(exprs), "int64")

    def body_at(index):
        stores = (Store(out, (make.add(i, size * n),), expr) for n, expr in enumerate(exprs))
        return Let(i, index, seq(stores))

    actual = np.zeros((len(exprs), size), "int64")
    build_program(program_of([out], for_each([out], size, body_at, target)), target)(actual.ravel())
    for expr, row in zip(exprs, actual, strict=True):
        assert row.tolist() == [evaluate(expr, {i: n}) for n in range(size)], str(expr)
