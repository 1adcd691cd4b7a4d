"""`infer_scan`, `decompose_scan`, and binding a scan's loops."""

from functools import partial

import numpy as np
import pytest

import looptir as lt
from looptir import ops
from tests.support.fuzz.scans import Tally, try_seed
from tests.support.scans import BODIES, assert_same, program


def inferred(func):
    sch = lt.Schedule(func)
    sch.infer_blocks()
    return sch, sch.infer_scan(sch.get_child_blocks("root")[-1])


def rows_of(step):
    lines = ["for i in range({m}):", " h[()] = 0", " for t in range(2, {n}):", f"  {step}"]
    return "".join(f"\n    {line}" for line in lines)


@pytest.mark.parametrize("sizes", [(2, 11), ("m", "n")])
@pytest.mark.parametrize("body", BODIES)
def test_the_steps_keep_the_result_and_replay(body, sizes):
    func = program(body, *sizes)
    sch, block = inferred(func)
    assert_same(func, partial(lt.interpret, sch.func), 2, 11)
    if body != "argmax":
        loop = sch.get_loops(block)[0 if body in ("across rows", "state as an argument") else 1]
        sch.decompose_scan(sch.split(loop, [None, 4])[0] if body != "across rows" else loop)
    lengths = [11] if sizes[1] == 11 else [11, 1, *[0] * ("[i, 0]" not in BODIES[body])]
    for n in lengths:
        assert_same(func, partial(lt.interpret, sch.func), 2, n)
    again = lt.Schedule(func)
    sch.trace.apply_to_schedule(again, remove_postproc=False)
    lt.ir.assert_structural_equal(again.func, lt.script.from_source(sch.func.script()))


@pytest.mark.parametrize(
    "step, why",
    [
        ("h[()] = T.max(h[()] + B[i, t], 0); Y[i, t] = h[()]", "cannot be regrouped"),
        ("h[()] = h[()] * h[()] + B[i, t]; Y[i, t] = h[()]", "cannot be regrouped"),
        ("Y[i, t] = Y[i, t - 1] + Y[i, t - 2]", "what another iteration stores"),
        ("h[()] += Y[i, t - 2]; Y[i, t] = h[()]", "what another iteration stores"),
        ("Y[i, t] = h[()]; h[()] += Y[i, t] + 1", "after that is stored"),
        ("Y[i, t] = B[i, t]", "needs the result of an earlier iteration"),
    ],
)
def test_what_is_no_scan_is_refused(step, why):
    with pytest.raises(lt.ScheduleError, match=why):
        inferred(program(rows_of(step), 2, 11))


@pytest.mark.parametrize(
    "step",
    [
        "h[()] += B[i, t]; Y[i, t // 2] = h[()]",
        "h[()] += B[i, t]; Y[i, h[()]] = t",
        "h[()] += 1 if B[i, t] > 0 else 0; Y[i, h[()]] = t",
        "h[()] += 1; Y[i, h[()] // 2] = t",
        "h[()] += 1; Y[i, h[()]] = t; Y[i, h[()] + 1] = t",
    ],
)
def test_steps_that_may_store_to_one_element_are_not_bound(step):
    sch, block = inferred(program(rows_of(step), 2, 34, "int32"))
    with pytest.raises(lt.ScheduleError, match=r"both write|depends on data"):
        sch.bind(sch.get_loops(block)[1], "threadIdx.x")


def test_parts_that_would_interleave_are_refused():
    sch, block = inferred(program("accumulator", 2, 12))
    with pytest.raises(lt.ScheduleError, match="not the outermost loop"):
        sch.decompose_scan(sch.split(sch.get_loops(block)[1], [3, 4])[1])


@pytest.mark.parametrize(
    "body, dtype, n, factors, axes",
    [
        ("backwards", "float32", 300, [96, 2], [None, "threadIdx.x"]),
        ("segmented", "float64", 2200, [2, 16, 1], ["blockIdx.x", "threadIdx.y", "threadIdx.x"]),
        ("compaction", "float32", 256, [32, 2], ["blockIdx.x", "threadIdx.x"]),
        ("compaction", "int32", 100, [64, 1], [None, "threadIdx.x"]),
        ("running argmax", "int32", 90, [3, 5, 2], [None, "threadIdx.x", "threadIdx.y"]),
        ("accumulator", "int64", 32 * 1060, [32, 1], ["blockIdx.x", "threadIdx.x"]),  # 3 levels
    ],
)
def test_bound_loops(body, dtype, n, factors, axes, target):
    func = program(body, 2, n, dtype)
    sch, block = inferred(func)
    row, term = sch.get_loops(block)
    for loop, axis in zip([row, *sch.split(term, [None, *factors])], ["blockIdx.y", *axes]):  # noqa: B905
        if axis:
            sch.bind(loop, axis)
    whole = lt.auto_schedule(sch, target)  # for the nests before and after
    assert "left as it is" in whole.explanation and "refused" not in whole.explanation
    assert_same(func, lt.build(whole, target), 2, n, dtype)


@pytest.mark.parametrize(
    "row_axis, axes, why",
    [
        (None, ["blockIdx.x", "threadIdx.x"], "each must come here once"),
        ("threadIdx.y", ["blockIdx.x", "threadIdx.x"], "that all share its tile"),
        ("blockIdx.y", ["blockIdx.x", None, "threadIdx.x"], "between two bound loops"),
        ("blockIdx.y", [None, "blockIdx.x", "threadIdx.x"], "that is its outermost"),
    ],
)
def test_a_look_back_that_could_hang_is_not_built(row_axis, axes, why):
    sch, block = inferred(program("accumulator", 2, 1 << 16))
    row, term = sch.get_loops(block)
    for loop, axis in zip([row, *sch.split(term, [None, 32, 32])], [row_axis, *axes]):  # noqa: B905
        if axis:
            sch.bind(loop, axis)
    with pytest.raises(lt.BuildError, match=why):
        lt.build(sch, "cuda-sim")


def test_a_restart_hides_a_nan():
    func = program(rows_of("h[()] = 1 if A[i, t] < 0 else h[()] + B[i, t]; Y[i, t] = h[()]"), 1, 66)
    sch, block = inferred(func)
    sch.bind(sch.get_loops(block)[1], "threadIdx.x")
    (a, b, y), last = np.ones((3, 1, 66), "float32"), np.zeros(1, "float32")
    a[0, 40], b[0, 5] = -1, np.nan
    lt.build(sch, "cuda-sim")(a, b, y, last)
    assert np.isnan(y[0, 5:40]).all() and y[0, 40:].tolist() == list(range(1, 27))


@pytest.mark.gpu
def test_a_look_back_gives_the_same_bits_on_every_run():
    x = ops.placeholder((1 << 24,))
    module = lt.compile(ops.function([x], ops.cumsum(x)), "cuda")
    terms = np.random.default_rng(0).random(1 << 24, "float32")
    sums = np.empty((4, 1 << 24), "float32")
    for each in sums:
        module(terms, each)
    assert (sums == sums[0]).all()
    np.testing.assert_allclose(sums[0], terms.cumsum(dtype="float64"), rtol=2e-6)


def test_random_recurrences():
    tally = Tally()
    assert [fault for seed in range(12) if (fault := try_seed(seed, tally))] == []
    assert any("refused" not in kind and "other" not in kind for kind in tally.kinds)


def test_a_scripts_own_binding_is_checked_even_if_all_terms_are_alike():
    text = """
    for t in T.thread_binding(32, thread="threadIdx.x"):
        with T.block("count"):
            vt = T.axis.reduce(32, t)
            with T.init():
                h[()] = 0
            h[()] += 1
            L[0] = h[()]"""
    with pytest.raises(lt.BuildError, match=r"both write L\[0\]"):
        lt.build(program(text, 1, 32), "cuda-sim")
