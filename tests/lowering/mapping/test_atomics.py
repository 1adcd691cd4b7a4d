"""Atomics, as a script writes them and as lowering makes them of scattered accumulations."""

import numpy as np
import pytest

import looptir as lt
from looptir.ir.dtype import as_dtype
from looptir.script import from_source
from looptir.script import tir as T
from tests.parser.test_run_time import run
from tests.support.backends import ALL_TARGETS, GPU_TARGETS, build

every_target = pytest.mark.parametrize("target", ALL_TARGETS)
UFUNCS = {"add": np.add, "min": np.minimum, "max": np.maximum}
UFUNCS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def spread(func, target, block=None):
    """The block's outer loop on threads."""
    sch = lt.Schedule(func)
    sch.infer_blocks()
    block = block or sch.get_child_blocks(sch.get_block("root"))[0]
    outer, inner = sch.split(sch.get_loops(block)[0], [None, 32])
    if target == "c":
        sch.parallel(outer)
    else:
        sch.bind(outer, "blockIdx.x")
        sch.bind(inner, "threadIdx.x")
    return sch.func


@every_target
@pytest.mark.parametrize(
    "dtype", ["int16", "int32", "uint32", "int64", "float16", "bfloat16", "float32", "float64"]
)
def test_each_atomic_on_each_dtype(dtype, target):
    ops = list(UFUNCS)[: 3 if "float" in dtype else None]
    lines = "".join(f"        T.atomic_{op}(O{op}[At[i]], X[i])\n" for op in ops)
    outputs = "".join(f', O{op}: T.Buffer((3,), "{dtype}")' for op in ops)
    inputs = f'At: T.Buffer((90,), "int32"), X: T.Buffer((90,), "{dtype}")'
    func = from_source(f"@T.prim_func\ndef f({inputs}{outputs}):\n    for i in range(90):\n{lines}")
    rng, kind = np.random.default_rng(0), as_dtype(dtype).to_numpy()
    at, x = rng.integers(0, 3, 90, "int32"), rng.integers(-5, 6, 90).astype(kind)
    results = [np.full(3, 3, kind) for _ in ops]
    run(spread(func, target), target, at, x, *results)
    for op, result in zip(ops, results, strict=True):
        UFUNCS[op].at(expected := np.full(3, 3, kind), at, x)
        np.testing.assert_array_equal(result, expected, op)


@pytest.mark.parametrize("target", ["interpreter", *ALL_TARGETS])
def test_old_values_hand_out_places(target):
    @T.prim_func
    def route(
        E: T.Buffer((70,), "int32"), N: T.Buffer((4,), "int32"), To: T.Buffer((4, 70), "int32")
    ):
        for i in range(70):
            place = T.atomic_add(N[E[i]], 1)
            To[E[i], place] = i

    experts = np.random.default_rng(0).integers(0, 4, 70, "int32")
    counts, tokens = np.zeros(4, "int32"), np.full((4, 70), -1, "int32")
    run(spread(route, target), target, experts, counts, tokens)
    for expert, count in enumerate(counts):
        assert sorted(tokens[expert, :count]) == np.flatnonzero(experts == expert).tolist()


@pytest.mark.parametrize("target", ["interpreter", *ALL_TARGETS])
@pytest.mark.parametrize("dtype", ["int16", "int64"])
def test_exchange_and_compare_and_swap(dtype, target):
    @T.prim_func
    def race(
        Cell: T.Buffer((1,), dtype), Lock: T.Buffer((1,), dtype), Seen: T.Buffer((2, 64), dtype)
    ):
        for i in range(64):
            Seen[0, i] = T.atomic_exch(Cell[0], i + 1)
            Seen[1, i] = T.atomic_cas(Lock[0], 0, i + 1)

    cell, lock, seen = np.zeros(1, dtype), np.zeros(1, dtype), np.zeros((2, 64), dtype)
    run(spread(race, target), target, cell, lock, seen)
    assert sorted([*seen[0], cell[0]]) == list(range(65))
    assert seen[1].tolist() == [0 if i + 1 == lock[0] else lock[0] for i in range(64)]


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_an_atomic_runs_once_for_each_iteration_around_it(target):
    @T.prim_func
    def count(
        At: T.Buffer((3, 64), "int32"), Out: T.Buffer((8,), "int32"), N: T.Buffer((2,), "int32")
    ):
        for b in T.thread_binding(3, thread="blockIdx.x"):
            with T.block("tile"):
                Own = T.alloc_buffer((8,), "int32", scope="shared")
                T.atomic_add(N[0], 1)
                for k in range(8):
                    Own[k] = 0
                for t in T.thread_binding(64, thread="threadIdx.x"):
                    Own[At[b, t]] += 1
                    for _ in T.thread_binding(2, thread="vthread.x"):
                        T.atomic_add(N[1], 1)
                for k in range(8):
                    T.atomic_add(Out[k], Own[k])

    at = np.random.default_rng(0).integers(0, 8, (3, 64), "int32")
    out, n = np.zeros(8, "int32"), np.zeros(2, "int32")
    run(count, target, at, out, n)
    assert (out.tolist(), n.tolist()) == (np.bincount(at.ravel()).tolist(), [3, 384])


def index_add(dtype="float32", columns=16):
    @T.prim_func
    def func(
        At: T.Buffer((40,), "int64"),
        X: T.Buffer((40, columns), dtype),
        Out: T.Buffer((6, columns), dtype),
    ):
        for i, j in T.grid(40, columns):
            with T.block("add"):
                vi, vj = T.axis.remap("SS", [i, j])
                Out[At[vi], vj] += X[vi, vj]

    return func


@pytest.mark.parametrize("target", [*GPU_TARGETS, "cuda-sim -arch=sm_80"])
@pytest.mark.parametrize("dtype, lanes", [("float32", 4), ("float16", 8), ("bfloat16", 2)])
def test_a_scattered_sum_gets_wide_atomics(dtype, lanes, target):
    sch = lt.Schedule(index_add(dtype))
    i, j = sch.get_loops("add")
    thread, lane = sch.split(j, [None, lanes])
    sch.bind(i, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(lane)
    rng, kind = np.random.default_rng(0), as_dtype(dtype).to_numpy()
    at, x = rng.integers(0, 6, 40), rng.integers(-4, 5, (40, 16)).astype(kind)
    np.add.at(expected := np.ones((6, 16), kind), at, x)
    run(sch.func, target, at, x, out := np.ones((6, 16), kind))
    np.testing.assert_array_equal(out, expected)
    mod = build(sch, target)
    assert mod.get_cubin() and "order can change a result:\n  Out" in repr(mod.report())
    has_wide = mod.target.limits.version >= 90 or dtype == "float16"
    assert ("red.global.add" in mod.get_source()) == has_wide
    at[7] = 6
    with pytest.raises(lt.BoundsError, match="index 6 is out of bounds for axis 0 of Out"):
        run(sch.func, target, at, x, out)


def test_a_dense_reduction_never_gets_atomics():
    @T.prim_func
    def func(At: T.Buffer((1,), "int32"), X: T.Buffer((64,)), Out: T.Buffer((4,))):
        for k in range(64):
            Out[At[0]] += X[k]

    with pytest.raises(lt.ScheduleError):
        spread(func, "cuda-sim")


def test_a_deterministic_function_gets_only_exact_atomics():
    with pytest.raises(lt.ScheduleError, match="is to be deterministic"):
        spread(index_add().with_attr("deterministic", True), "cuda-sim")
    with pytest.raises(lt.BuildError, match="is to be deterministic"):
        lt.build(spread(index_add(), "c").with_attr("deterministic", True), "c")
    exact = spread(index_add("int32").with_attr("deterministic", True), "cuda-sim")
    assert not lt.build(exact, "cuda-sim").report().unordered


def test_a_plain_read_among_atomics_is_refused():
    @T.prim_func
    def func(N: T.Buffer((1,), "int32"), Seen: T.Buffer((64,), "int32")):
        for i in range(64):
            T.atomic_add(N[0], 1)
            Seen[i] = N[0]

    with pytest.raises(lt.ScheduleError, match=r"N\[0\]"):
        spread(func, "cuda-sim")


@pytest.mark.parametrize(
    "line, message",
    [
        ("T.atomic_add(1, 2)", "takes an element"),
        ("T.atomic_or(F[0], 1)", "needs integers"),
        ("T.atomic_add(B[0], 1)", "16 bits or more"),
        ("T.atomic_add(N[0], 0.5)", "drop the fraction"),
        ("F[T.atomic_add(N[0], 1)] = 1", "on a line of its own"),
    ],
)
def test_mistakes(line, message):
    head = 'def f(F: T.Buffer((4,)), B: T.Buffer((4,), "int8"), N: T.Buffer((4,), "int32")):'
    with pytest.raises(lt.ScriptError, match=message):
        from_source(f"@T.prim_func\n{head}\n    {line}")
