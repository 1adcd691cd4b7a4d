"""The rules share a reduction over tuples among threads, and read a long row once."""

import numpy as np
import pytest

import looptir as lt
from looptir import ops, te
from tests.support.backends import build
from tests.support.reducers import CHOICES, PROGRAMS, arrays_for


def scheduled(func, target):
    sch = lt.auto_schedule(func, target)
    assert "refused" not in sch.explanation, sch.explanation
    return sch


@pytest.mark.parametrize("name", ["first", "last", "tvm", "if", "welford", "attention"])
def test_threads_share_a_row_of_tuples(name, target):
    func = PROGRAMS[name](6, 600)
    sch, arrays = scheduled(func, target), arrays_for(name, func)
    assert "threads stream each row" in sch.explanation
    lt.interpret(func, *(expected := [array.copy() for array in arrays]))
    build(sch, target)(*arrays)
    for found, wanted in zip(arrays, expected, strict=True):
        np.testing.assert_allclose(found, wanted, 0 if name in CHOICES else 1e-5, 1e-6)


def argmax(x, axis):
    def combine(best, term):
        takes = term[1] > best[1]
        return tuple(te.if_then_else(takes, new, old) for old, new in zip(best, term, strict=True))

    reducer = te.comm_reducer(combine, lambda *_: (0, -np.inf))
    k = te.reduce_axis((0, x.shape[axis]), "k")
    index, _ = te.compute(
        (x.shape[1 - axis],), lambda i: reducer((k, x[i, k] if axis else x[k, i]), k), "argmax"
    )
    return te.create_prim_func([x, te.compute(index.shape, lambda i: index[i] + 1, "place")])


@pytest.mark.parametrize(
    ("shape", "declared", "axis", "rule"),
    [
        ((2, 40000), None, 1, "parts"),
        ((2, 40001), (2, te.var("n")), 1, "parts"),
        ((700, 40), None, 0, "down the columns"),
        ((700, 5), None, 1, "a thread for each"),
    ],
)
def test_argmax_keeps_the_first_of_its_ties(shape, declared, axis, rule, target):
    sch = scheduled(argmax(te.placeholder(declared or shape), axis), target)
    assert rule in sch.explanation
    x = np.random.default_rng(0).integers(0, 300, shape).astype("float32")
    build(sch, target)(x, out := np.empty(shape[1 - axis], "int32"))
    np.testing.assert_array_equal(out, x.argmax(axis) + 1)


def softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


# The operator, NumPy's, and how often the result needs the row besides.
STATISTICS = {
    "softmax": (ops.softmax, softmax, 1),
    "logsumexp": (
        lambda x: ops.logsumexp(x, 1),
        lambda x: x.max(1) + np.log(np.exp(x - x.max(1, keepdims=True)).sum(1)),
        0,
    ),
    "var": (lambda x: ops.var(x, 1), lambda x: x.var(1, ddof=1), 0),
    "layer_norm": (
        ops.layer_norm,
        lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5),
        1,
    ),
}
LENGTH = 150000


def hard_rows(name):
    """A row that rises all the way, and one that is far from zero or begins masked."""
    x = np.random.default_rng(0).standard_normal((2, LENGTH))
    x[0] = np.linspace(-3, 0, LENGTH)
    if name in ("softmax", "logsumexp"):
        x[1, : LENGTH // 3] = -np.inf
    else:
        x[1] += 100
    return x.astype("float32")


@pytest.mark.parametrize(
    ("name", "rows", "length", "rule"),
    [
        *((name, 2, LENGTH, "in parts") for name in STATISTICS),
        *((name, "m", "n", "take each row in one pass") for name in STATISTICS),
        ("softmax", 2, "n", "in parts"),
    ],
)
def test_a_long_row_is_read_once_for_its_statistics(name, rows, length, rule, target):
    operator, in_numpy, again = STATISTICS[name]
    source = te.placeholder(
        [te.var(n) if isinstance(n, str) else n for n in (rows, length)], name="x"
    )
    sch = scheduled(ops.function([source], operator(source)), target)
    assert rule in sch.explanation
    mod, x = build(sch, target), hard_rows(name)
    exact, peer = in_numpy(x.astype("float64")), in_numpy(x)
    mod(x, out := np.empty_like(peer))

    def error(result):
        return np.array(
            [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(result, exact, strict=True)]
        )

    # NumPy may be lucky with the last place of a mean that is 100 deviations from zero.
    floor = [3e-7, 1.2e-5 if name == "layer_norm" else 3e-7]
    assert (error(out) <= np.maximum(2 * error(peer), floor)).all(), (error(out), error(peer))
    if target == "cuda-sim":
        counts = [each["x"] for each in mod._profile((x, out)).values() if "x" in each]
        assert sum(each.load_transactions for each in counts) * 32 == (1 + again) * x.nbytes
        assert counts[0].load_requests < (1 + again) * x.size / 100  # 128 elements make one.


def test_a_running_mean_keeps_its_digits_over_many_tiles(target):
    source = te.placeholder((te.var("m"), te.var("n")))
    mod = build(scheduled(ops.function([source], ops.layer_norm(source)), target), target)
    x = np.tile(np.float32([99.1, 101.1]), (1, 400000))  # Every tile rounds the sum the same way.
    mod(x, out := np.empty_like(x))
    exact = STATISTICS["layer_norm"][1](x.astype("float64"))
    np.testing.assert_allclose(out, exact, atol=3 * np.spacing(np.float32(100)))


def test_a_vocabulary_is_rolled_and_a_row_that_fits_registers_is_not():
    for length, rule in [(128256, "take each row in one pass"), (32768, "in registers")]:
        source = te.placeholder((4096, length), "bfloat16")
        assert (
            rule in scheduled(ops.function([source], ops.softmax(source)), "cuda-sim").explanation
        )
