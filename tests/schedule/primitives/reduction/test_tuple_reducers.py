"""Reducers over tuples, through rfactor, reorder, decompose_reduction and threads."""

import numpy as np
import pytest

import looptir as lt
from looptir import te
from looptir.script import tir as T
from tests.support.reducers import CHOICES, INF, PROGRAMS, argmax, arrays_for, chan, reduced

ROWS, LENGTH = 6, 70
KEEP_ORDER = ("tvm", "topi", "topi, int64", "recurrence")
REORDER = ("by index", "top two", "welford", "welford, integer count", "chan", "weighted chan")


def interpreted(func, arrays):
    arrays = [array.copy() for array in arrays]
    lt.interpret(func, *arrays)
    return arrays


def check(name, func, sch, target=None):
    arrays = arrays_for(name, func)
    expected = interpreted(func, arrays)
    if target:
        lt.build(sch, target)(*arrays)
    else:
        arrays = interpreted(lt.script.from_source(sch.func.script()), arrays)
    for found, wanted in zip(arrays, expected, strict=True):
        tolerance = 0 if name in CHOICES else 2e-5
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)


def started(name, length=LENGTH):
    sch = lt.Schedule(func := PROGRAMS[name](ROWS, length))
    return func, sch, *sch.get_loops("R")


def test_the_loop_nests_mean_what_numpy_does():
    _, k, v = found = interpreted(func := argmax("numpy", 6, 70), arrays_for("numpy", func))
    np.testing.assert_array_equal(k[1:], found[0].argmax(1)[1:])
    np.testing.assert_array_equal(v[1:], found[0].max(1)[1:])
    x, n, mean, m2 = interpreted(func := PROGRAMS["chan"](6, 70), arrays_for("chan", func))
    kept = np.ma.masked_less_equal(x, -1)
    np.testing.assert_allclose([mean, m2 / n], [kept.mean(1), kept.var(1)], atol=1e-5)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("interleaved", [False, True])
def test_rfactor(name, interleaved):
    func, sch, _, k = started(name)
    loop = sch.split(k, [None, 16] if interleaved else [8, 16])[interleaved]  # Some are empty.
    partial = sch.rfactor(loop, 1)
    check(name, func, sch)
    sch.rfactor(sch.split(sch.get_loops(partial)[1 + (not interleaved)], [2, None])[0], 0)
    sch.decompose_reduction("R", sch.get_loops("R")[0])
    check(name, func, sch)


@pytest.mark.parametrize("name", PROGRAMS)
def test_reorder_needs_the_block_itself_to_commute(name):
    func, sch, _, k = started(name)
    outer, inner = sch.split(k, [None, 7])
    if name not in REORDER:
        with pytest.raises(lt.ScheduleError, match=r"other way round|depends on data"):
            sch.reorder(inner, outer)
        return
    sch.reorder(inner, outer)
    check(name, func, sch)


@pytest.mark.parametrize("name", PROGRAMS)
def test_threads_share_a_row(name, target):
    threads = [8, 32, 48, 64, 320, 35][list(PROGRAMS).index(name) % 6]
    func, sch, i, k = started(name, 2 * threads + 3)
    sch.bind(sch.split(k, [None, threads])[1], "threadIdx.x")
    sch.bind(i, "blockIdx.x")
    check(name, func, sch, target)


@pytest.mark.parametrize("name", KEEP_ORDER)
@pytest.mark.parametrize(("threads", "axis"), [(320, "x"), (35, "x"), (12, "y")])
def test_threads_keep_the_order_of_their_runs(name, threads, axis, target):
    func, sch, i, k = started(name, 700)
    sch.bind(sch.split(k, [threads, None])[0], f"threadIdx.{axis}")
    sch.bind(i, "blockIdx.x" if axis == "x" else "threadIdx.x")
    check(name, func, sch, target)


@pytest.mark.parametrize("name", ["first", "last", "numpy", "if", "welford", "attention", "tvm"])
def test_threads_share_the_parts(name, target):
    func, sch, _, k = started(name)
    partial = sch.rfactor(
        sch.split(k, [None, 32] if name != "tvm" else [32, None])[name != "tvm"], 1
    )
    for block in (partial, "R"):
        row, *loops = sch.get_loops(block)
        part = next(loop for loop in loops if sch.get(loop).extent == 32)
        sch.bind(row, "blockIdx.x")
        sch.bind(part, "threadIdx.x")
    check(name, func, sch, target)


def same(x, k):
    return x


@pytest.mark.parametrize(
    ("combine", "identity", "terms", "why"),
    [
        (lambda a, b: a * 0.5 + b, 0, same, r"not associative: \S+ and \S+, and then"),
        (lambda a, b: te.max(a, b) + 1, 0, same, "not associative"),
        (lambda a, b: te.if_then_else(a + b == 7, 0.0, a + b), 0, same, "a value that it computes"),
        (lambda a, b: te.min(a + b, 100.0), 0, same, "a value that it computes"),
        (
            lambda a, b: te.if_then_else(a == 12345, b, a * b + a + b),
            0,
            same,
            "earlier step|not as",
        ),
        (lambda a, b: te.sqrt(a * a + b * b), 0, same, "no algebra for"),
        (lambda a, b: a + b + a * b * te.exp(-99 * (a - b) * (a - b)), 0, same, "so steep"),
        (chan, (0, 0, 0), lambda x, k: (x, x * x, 0.0), "both signs"),
        (
            lambda a, b: (te.max(a[0], b[0]), te.if_then_else(b[0] > a[0], b[1], a[1])),
            (-INF, -1),
            lambda x, k: (x, k),
            "not associative.*nan",
        ),
    ],
)
def test_refusals_say_why(combine, identity, terms, why):
    sch = lt.Schedule(reduced(combine, identity, terms, 2, 8))
    outer, inner = sch.split(sch.get_loops("R")[1], [2, 4])
    for step in (lambda: sch.rfactor(outer, 0), lambda: sch.bind(inner, "threadIdx.x")):
        with pytest.raises(lt.ScheduleError, match=f"(?s){why}".replace(" ", r"\s+")):
            step()


def conditional_sums():
    x, n = te.placeholder((3, 50), name="X"), te.placeholder((3,), "int32", "N")
    k = te.reduce_axis((0, 64), "k")  # Only the condition keeps the load in bounds.

    def formula(i):
        return te.sum(x[i, k], k, where=te.all(k < 50, k < n[i]), init=-0.0)

    @T.prim_func
    def by_if(
        X: T.Buffer((3, 50), "float32"), N: T.Buffer((3,), "int32"), R: T.Buffer(3, "float32")
    ):
        for i, k in T.grid(3, 64):
            with T.block("R"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    R[vi] = 0.0
                if vk < 50 and vk < N[vi]:
                    term = X[vi, vk]
                    R[vi] += term

    return [te.create_prim_func([x, n, te.compute((3,), formula, name="R")]), by_if]


@pytest.mark.parametrize("func", conditional_sums(), ids=["where", "if"])
def test_a_conditional_update_is_an_ordinary_one(func, target):
    sch = lt.Schedule(func)
    partial = sch.rfactor(sch.split(sch.get_loops("R")[1], [None, 2])[1], 0)
    for block in (partial, "R"):
        sch.bind(sch.get_loops(block)[0], "blockIdx.x")
        sch.bind(sch.get_loops(block)[1], "threadIdx.x")
    x, n = np.arange(150, dtype="float32").reshape(3, 50), np.array([0, 17, 60], "int32")
    x[1, 17:] = np.nan
    lt.build(sch, target)(x, n, out := np.empty(3, "float32"))
    np.testing.assert_array_equal(out, [0, x[1, :17].sum(), x[2].sum()])
