"""The less common functions of libm, the bit functions and random numbers, on every target."""

import math

import numpy as np
import pytest

import looptir as lt
from looptir.ir import make
from looptir.ir.builder.operators import Symbolic
from looptir.ir.dtype import as_dtype
from looptir.ir.scalar import evaluate
from looptir.script import from_source
from looptir.script import tir as T
from tests.parser.test_run_time import run
from tests.support.backends import GPU_TARGETS
from tests.support.programs import run_map
from tests.target.emit.test_numerics import check, every_target, expected_of, operands

UNARY = [
    "asin",
    "acos",
    "sinh",
    "cosh",
    "asinh",
    "acosh",
    "atanh",
    "expm1",
    "erfc",
    "lgamma",
    "signbit",
    "isfinite",
]
BINARY = ["atan2", "hypot", "copysign", "nextafter", "fmin", "fmax"]


@every_target
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_of_floats_agree_with_pytorch(dtype, target):
    torch = pytest.importorskip("torch")
    values = [-math.inf, -7.5, -2, -1, -0.3, -0.0, 0.0, 1e-9, 0.6, 1, 3, 21.25, math.inf, math.nan]
    a, b = (x.ravel().astype(dtype) for x in np.meshgrid(values, values))
    x, y = torch.from_numpy(a), torch.from_numpy(b)
    expected = {name: getattr(torch, name)(x) for name in UNARY}
    expected |= {name: getattr(torch, name)(x, y) for name in BINARY}
    with np.errstate(all="ignore"):
        expected |= {"exp10": 10**x, "cbrt": np.cbrt(a)}

    def compute(*names):
        pair = [Symbolic(name) for name in names]
        return [getattr(T, name)(*pair[: 1 + (name in BINARY)]).expr for name in expected]

    interpreted = [values for _, values in expected_of([a, b], compute)]
    for name, *results in zip(expected, run_map([a, b], compute, target), interpreted, strict=True):
        for result in results:
            wanted, tolerance = np.asarray(expected[name], "float64"), 8 * np.finfo(dtype).eps
            tolerance *= 0 if name in ("nextafter", "copysign") else 4
            floor = tolerance if name == "lgamma" else 1e-38  # It cancels near its zeros.
            np.testing.assert_allclose(np.float64(result), wanted, tolerance, floor, err_msg=name)


@every_target
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_exact_functions_of_floats(dtype, target):
    def compute(a, b):
        return [make.call("remainder", a, b), make.call("ldexp", a, b)]

    check(operands(as_dtype(dtype), 2, random=50), compute, target)


@every_target
def test_gamma(target):
    x = np.float64([5, 0.5, -0.5, 0, -0.0, -2, 200, -math.inf])
    root = math.sqrt(math.pi)
    expected = [24, root, -2 * root, math.inf, -math.inf, math.nan, math.inf, math.nan]
    np.testing.assert_allclose(
        run_map([x], lambda a: [make.call("tgamma", a)], target)[0], expected
    )
    np.testing.assert_allclose(expected_of([x], lambda a: [make.call("tgamma", a)])[0][1], expected)


def test_what_the_bit_functions_mean():
    def value(op, *args):
        return evaluate(make.call(op, *(make.const(x, as_dtype("int8")) for x in args)), {})

    assert [value("popcount", x) for x in (0, 5, -1)] == [0, 2, 8]
    assert [value("clz", x) for x in (0, 5, -1)] == [8, 5, 0]
    assert [value("ctz", x) for x in (0, 12, -128)] == [8, 2, 7]
    assert [value("bit_reverse", x) for x in (1, 6, -1)] == [-128, 96, -1]
    assert [value("mulhi", 100, x) for x in (100, -100)] == [39, -40]
    assert evaluate(T.ldexp(T.float32(3), 4).expr, {}) == 48
    assert evaluate(T.remainder(T.float32(7), 4).expr, {}) == -1


@every_target
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_bit_functions(dtype, target):
    def compute(a, b):
        unary = [make.call(op, a) for op in ("popcount", "clz", "ctz", "bit_reverse")]
        return [*unary, make.call("mulhi", a, b)]

    check(operands(as_dtype(dtype), 2, random=50), compute, target)


# Random123's kat_vectors for philox4x32 with 10 rounds: the counter, the key and the result.
KNOWN_ANSWERS = """
00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8
ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd
243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1
"""


@every_target
def test_philox_gives_the_published_answers(target):
    words = np.uint32([int(word, 16) for word in KNOWN_ANSWERS.split()]).reshape(3, 10)
    lower, upper, key = (np.ascontiguousarray(x) for x in words[:, :6].copy().view("uint64").T)

    def compute(*names):
        return [T.philox(*map(Symbolic, names), word).expr for word in range(4)]

    inputs = [key, upper, lower]
    np.testing.assert_array_equal(run_map(inputs, compute, target), words[:, 6:].T)
    assert [values for _, values in expected_of(inputs, compute)] == words[:, 6:].T.tolist()


@T.prim_func
def draw(seed: T.int64, U: T.Buffer(("n",)), N: T.Buffer(("n",))):
    for i in range(U.shape[0]):
        U[i] = T.random_uniform(seed, i)
        N[i] = T.random_normal(seed, i, stream=1)


def test_random_numbers_have_their_distributions_under_any_schedule():
    lt.ir.assert_structural_equal(draw, from_source(draw.script()))
    u, n = np.empty((2, 200_000), "float32")
    lt.compile(draw, target="c")(7, u, n)
    assert 0 <= u.min() < 1e-4 and 1 - 1e-4 < u.max() < 1
    np.testing.assert_allclose(np.quantile(u, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.005)
    np.testing.assert_allclose(np.quantile(n, [0.025, 0.5, 0.8413]), [-1.96, 0, 1], atol=0.02)
    assert abs(np.corrcoef(u, n)[0, 1]) < 0.01
    for call in (lt.compile(draw, target="cuda-sim"), lambda *args: lt.interpret(draw, *args)):
        call(7, *(few := np.empty((2, 48), "float32")))
        np.testing.assert_array_equal(few[0], u[:48])
        np.testing.assert_allclose(few[1], n[:48], atol=1e-5)


@T.prim_func
def functions(X: T.Buffer((256,)), Y: T.Buffer((8, 256))):
    for i in range(256):
        x = X[i]
        Y[0, i], Y[1, i], Y[2, i], Y[3, i] = T.log(x), T.sin(x), T.cos(x), T.tanh(x)
        Y[4, i], Y[5, i], Y[6, i], Y[7, i] = T.sqrt(x), T.rsqrt(x), T.sigmoid(x), T.exp10(x)


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_approximate_functions_only_on_request(target):
    def source(level):
        sch = lt.auto_schedule(functions.with_attr("fast_math", level), target)
        return lt.lower(sch, target).source.text

    assert "approx" not in source(None) + source(1)
    assert all(f"{x}.approx" in source(2) for x in ("lg2", "sin", "cos", "tanh", "sqrt", "ex2"))
    x, y = np.linspace(0.01, 3, 256, dtype="float32"), np.empty((8, 256), "float32")
    run(lt.auto_schedule(functions.with_attr("fast_math", 2), target).func, target, x, y)
    x = np.float64(x)
    exact = [np.log(x), np.sin(x), np.cos(x), np.tanh(x), x**0.5, x**-0.5, 1 / (1 + np.exp(-x))]
    for row, wanted in enumerate([*exact, 10**x]):
        np.testing.assert_allclose(y[row], wanted, 2**-10 if row == 3 else 2e-6, 2e-6)
