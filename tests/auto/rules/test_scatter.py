"""Scatters and ragged batches in plain loops: the rules share them out, and keep their meaning."""

import warnings

import numpy as np
import pytest

import looptir as lt
from looptir.ir.stmt import For, LoopKind
from looptir.ir.visit import walk
from looptir.script import from_source
from tests.parser.test_run_time import run
from tests.support.backends import ALL_TARGETS

HEAD = """
@T.prim_func
def f(
    At: T.Buffer((N,), "int32"{fact}),
    X: T.Buffer((N, D)),
    Out: T.Buffer((M, D)),
    Other: T.Buffer((M, D)),
):
"""
ROWS = "    for i, j in T.grid(X.shape[0], X.shape[1]):\n        "
ONE = "    for i in range(X.shape[0]):\n        "
SEQUENCES = "    for b in range(X.shape[0] - 1):\n        "
TOKENS = "for t in range(At[b], At[b + 1]):\n            "
COLUMNS = "for j in range(X.shape[1]):\n                "
PROGRAMS = {
    "write": ROWS + "Out[At[i], j] = X[i, j]",
    "padded write": ROWS + "if At[i] >= 2:\n            Out[At[i], j] = X[i, j]",
    "two caches": ROWS + "s = At[i]\n        Out[s, j] = X[i, j]\n        Other[s, j] = -X[i, j]",
    "index_add": ROWS + "Out[At[i], j] += X[i, j]",
    "named": ONE + "s = At[i]\n        if s > 1:\n            " + COLUMNS + "Out[s, j] += X[i, j]",
    "moving average": ROWS + "Out[At[i], j] = X[i, j] - Out[At[i], j]",
    "elements": ONE + "Out[At[i], 0] = X[i, 0]",
    "histogram": ONE + "Out[At[i] % 4, 0] += X[i, 0]",
    "two histograms": ONE + "Out[At[i], 0] += X[i, 0]\n        Other[At[i], 0] += 1",
    "rows and counts": ONE + "Other[At[i], 0] += 1\n        for j in range(8):\n            "
    "Out[At[i], j] = X[i, j]",
    "maxima": ONE + "Out[At[i], 0] = T.max(Out[At[i], 0], X[i, 0])",
    "by value": ONE + 'Out[T.abs(X[i, 0]).astype("int32"), 0] += 1',
    "ragged": SEQUENCES + TOKENS + COLUMNS + "Out[t, j] = X[b, j] + t",
    "ragged rows": SEQUENCES + TOKENS + "Out[t, 0] = X[b, 0]",
    "segment sums": SEQUENCES + TOKENS + COLUMNS + "Out[b, j] += Other[t, j]",
}


def program(name, n, d, m, fact=""):
    text = HEAD.format(fact=fact and f", {fact}=True") + PROGRAMS[name]
    return from_source(text, {"N": n, "D": d, "M": m})


def data(n, d, m, fact=""):
    rng = np.random.default_rng(0)
    at = rng.permutation(m)[:n] if fact == "distinct" else rng.integers(0, m, n)
    values = (rng.integers(-3, 4, (rows, d)).astype("float32") for rows in (n, m, m))
    return [np.int32(np.sort(at) if fact == "sorted" else at), *values]


def scheduled(func, target):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return lt.auto_schedule(func, target)


def assert_agrees(func, sch, target, arrays):
    lt.interpret(func, *(expected := [x.copy() for x in arrays]))
    run(sch.func, target, *arrays)
    for actual, wanted in zip(arrays, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


# The program, its sizes, its fact, and what the GPU's rules choose.
CASES = [
    ("write", (20, 32, 30), "distinct", "a thread for each few elements"),
    ("write", (20, 32, 7), "", "owners"),
    ("write", (300, 2, 7), "", "the last store"),
    ("padded write", (300, 2, 7), "", "the last store"),
    ("two caches", (20, 32, 30), "distinct", "a thread for each few elements"),
    ("two caches", (300, 2, 7), "", "the last store"),
    ("index_add", (40, 8, 7), "", "with atomics"),
    ("named", (40, 8, 7), "", "a thread for each few elements, with atomics"),
    ("moving average", (20, 32, 7), "", "owners"),
    ("elements", (300, 1, 50), "", "the last store"),
    ("histogram", (700, 1, 4), "", "copies"),
    ("two histograms", (700, 1, 4), "", "copies"),
    ("rows and counts", (300, 8, 7), "", "the last store"),
    ("maxima", (300, 1, 50), "", "with atomics"),
    ("by value", (300, 1, 50), "", "with atomics"),
    ("ragged", (5, 8, 40), "sorted", "each sequence"),
    ("ragged rows", (5, 1, 600), "sorted", "each sequence"),
    ("segment sums", (5, 40, 30), "sorted", "each sequence"),
]


@pytest.mark.parametrize("target", ALL_TARGETS[1:])
@pytest.mark.parametrize("name, sizes, fact, choice", CASES)
def test_on_a_gpu(name, sizes, fact, choice, target):
    func = program(name, *sizes, fact)
    sch = scheduled(func, target)
    assert choice in sch.explain()
    assert_agrees(func, sch, target, data(*sizes, fact))


@pytest.mark.parametrize("target", ["c", "cuda-sim"])
@pytest.mark.parametrize(
    "name, fact",
    [("write", ""), ("write", "distinct"), ("index_add", ""), ("ragged", "sorted")],
)
def test_with_symbolic_sizes(name, fact, target):
    func = program(name, "n", "d", "m", fact)
    sch = scheduled(func, target)
    assert target != "c" or "atomic" not in lt.build(sch, target).get_source()
    assert any(x.kind is not LoopKind.SERIAL for x in walk(sch.func.body) if isinstance(x, For))
    assert_agrees(func, sch, target, data(9, 5, 12, fact))
    assert_agrees(func, sch, target, data(1, 0, 1, fact))


def test_a_histogram_on_the_cpu_has_copies():
    func = program("histogram", "n", 1, 4)
    sch = scheduled(func, "c")
    assert "16 copies" in sch.explain()
    assert_agrees(func, sch, "c", data(100, 1, 4))


def test_wide_rows_go_out_in_wide_atomics():
    source = lt.lower(scheduled(program("index_add", 32768, 1024, 4096), "cuda-sim"), "cuda-sim")
    assert "red.global.add.v4.f32" in source.source.text


@pytest.mark.parametrize("name, sizes", [("index_add", (60, 32, 5)), ("histogram", (2100, 1, 4))])
def test_the_deterministic_form_has_no_float_atomics(name, sizes):
    func = program(name, *sizes).with_attr("deterministic", True)
    sch = scheduled(func, "cuda-sim")
    assert "atomic" not in lt.build(sch, "cuda-sim").get_source()
    assert_agrees(func, sch, "cuda-sim", data(*sizes))


def test_pytorchs_switch_chooses_the_repeatable_form():
    torch = pytest.importorskip("torch")
    func = program("index_add", 200, 32, 2)
    compiled = lt.compile(func, "cuda-sim")
    by_hand = lt.build(lt.auto_schedule(func, "cuda-sim"), "cuda-sim")
    at, x, out, other = data(200, 32, 2)
    x *= np.exp(np.arange(200, dtype="float32") % 17)[:, None]
    np.add.at(in_order := out.copy(), at, x)
    torch.use_deterministic_algorithms(True)
    try:
        compiled(at, x, out, other)
        assert compiled["main"].repeatable.cache_info().currsize == 1
        with pytest.raises(lt.ArgumentError, match="order of its atomics on Out"):
            by_hand(at, x, out, other)
    finally:
        torch.use_deterministic_algorithms(False)
    np.testing.assert_array_equal(out, in_order)


@pytest.mark.parametrize("name, d", [("moving average", 1), ("ragged", 8)])
def test_what_stays_nearly_serial_is_reported(name, d):
    func = program(name, 200, d, 5000)
    with pytest.warns(lt.ParallelismWarning, match="distinct=True or its offsets with sorted=True"):
        sch = lt.auto_schedule(func, "cuda-sim")
    arrays = data(200, d, 5000)
    arrays[0] %= 9
    assert_agrees(func, sch, "cuda-sim", arrays)


def test_the_steps_refuse_what_they_would_change():
    def schedule(name):
        sch = lt.Schedule(program(name, 8, 4, 8))
        sch.infer_blocks()
        return sch

    with pytest.raises(lt.ScheduleError, match="earlier stores matter too"):
        schedule("index_add").keep_last("Out")
    with pytest.raises(lt.ScheduleError, match="does more than accumulate"):
        (sch := schedule("moving average")).rfactor(sch.get_loops("Out")[0], 0)
    with pytest.raises(lt.ScheduleError, match="no index that its data choose"):
        sch.split_by_owner(sch.get_loops("Out")[1], 2)
    text = HEAD.format(fact="") + ROWS + "Out[At[i], j] = Out[At[7 - i], j]"
    (sch := lt.Schedule(from_source(text, {"N": 8, "D": 4, "M": 8}))).infer_blocks()
    with pytest.raises(lt.ScheduleError, match="owners would not be independent"):
        sch.split_by_owner(sch.get_loops("Out")[0], 2)
