"""Plain code on a fragment that needs another thread's element is refused at its step."""

import numpy as np
import pytest

import looptir as lt
from looptir.intrin.tensor_core.fragments import accumulator_layout
from looptir.schedule.analysis.locate import replaying
from tests.support.block_motion import nest, schedule
from tests.support.gemms import small_integers
from tests.support.lowering import check

A, B = small_integers((32, 16), "float16"), small_integers((16, 16), "float16", 1)
ACC = A.astype("float32") @ B.astype("float32").T
ROWS = {"i": 32, "j": 16}
ACCUMULATOR = lt.layout.fragment([(4, -1, 2), (8, -2, 1)], [(2, -1, 1), (2, -2, 8)])


def product_then(body, init=None):
    """A warp for every 16 rows of acc = A × Bᵀ, then the block "out". Returns the tile's loop."""
    update = "acc[vi, vj] += T.float32(A[vi, vk]) * T.float32(B[vj, vk])"
    sch = schedule(
        {"A": (A.shape, "float16"), "B": (B.shape, "float16"), "C": (32,) if init else (32, 16)},
        {"acc": (32, 16)},
        nest("mma", ROWS | {"k": 16}, update, "SSR", "acc[vi, vj] = 0.0"),
        nest("out", ROWS, body, "SR" if init else "SS", init),
    )
    warp, tile = sch.split(sch.get_loops("mma")[0], [None, 16])
    sch.bind(warp, "warp")
    for operand in (0, 1):
        sch.compute_at(sch.cache_read("mma", operand, "fragment"), warp)
    sch.set_scope("mma", 0, "fragment")
    sch.decompose_reduction("mma", tile)
    return sch, warp, tile


POLYNOMIAL = ("C[vi] = C[vi] * -1 + acc[vi, vj]", "C[vi] = 0.0")
ALTERNATING = ACC[:, 1::2].sum(1) - ACC[:, ::2].sum(1)
ACROSS_THREADS = {
    "an update in order": (*POLYNOMIAL, ALTERNATING),
    "a conditional store": (
        "if acc[vi, vj] > C[vi]: C[vi] = acc[vi, vj]",
        "C[vi] = -999.0",
        ACC.max(1),
    ),
    "a row's first element": ("C[vi, vj] = acc[vi, vj] - acc[vi, 0]", None, ACC - ACC[:, :1]),
}


@pytest.mark.parametrize(("body", "init", "expected"), ACROSS_THREADS.values(), ids=ACROSS_THREADS)
def test_the_refusal_names_a_way_that_works(target, body, init, expected):
    sch, warp, tile = product_then(body, init)
    sch.reverse_compute_at("out", warp)
    before = sch.mod
    with pytest.raises(
        lt.ScheduleError,
        match=r'(?s)tensorize.*\^\^.*different threads.*cache_read\("out", "acc_fragment"',
    ):
        sch.tensorize(tile, "mma")
    assert sch.mod is before
    sch.cache_read("out", "acc_fragment", "shared")
    sch.distribute(sch.get_loops("out")[1])
    sch.tensorize(tile, "mma")
    check(sch, target, [A, B], expected)


def test_whichever_step_comes_last_is_refused():
    sch, warp, tile = product_then(*POLYNOMIAL)
    sch.tensorize(tile, "mma")  # The update is in a nest of its own, so all is still open.
    with pytest.raises(lt.ScheduleError, match=r"(?s)reverse_compute_at.*reduces acc_fragment"):
        sch.reverse_compute_at("out", warp)

    sch, warp, _ = product_then(*POLYNOMIAL)
    sch.reverse_compute_at("out", warp)
    with pytest.raises(lt.ScheduleError, match=r"(?s)set_layout.*reduces acc_fragment"):
        sch.set_layout("out", "acc_fragment", ACCUMULATOR)


def test_a_copy_in_another_fragment_does_not_help():
    sch, warp, tile = product_then(*POLYNOMIAL)
    sch.reverse_compute_at("out", warp)
    sch.cache_read("out", "acc_fragment", "fragment")
    with pytest.raises(lt.ScheduleError, match="reduces acc_fragment_fragment"):
        sch.tensorize(tile, "mma")


def test_a_thread_may_combine_the_elements_that_it_holds(target):
    sch, warp, tile = product_then("C[vi, vj] = acc[vi, vj] - acc[vi, vj // 2 * 2]")
    sch.reverse_compute_at("out", warp)
    sch.tensorize(tile, "mma")
    check(sch, target, [A, B], ACC - np.repeat(ACC[:, ::2], 2, axis=1))


def test_a_trace_may_add_the_copy_later(target):
    sch, warp, tile = product_then(*POLYNOMIAL)
    sch.reverse_compute_at("out", warp)
    with replaying():
        sch.tensorize(tile, "mma")
    with pytest.raises(lt.BuildError, match="it reduces over them"):
        lt.build(sch, "cuda-sim")
    sch.distribute(sch.get_loops("out")[1])  # It is no worse for this step.
    sch.cache_read("out", "acc_fragment", "shared")
    again = lt.Schedule(sch.history[0][1])
    lt.Trace.from_python(str(sch.trace)).apply_to_schedule(again)
    check(again, target, [A, B], ALTERNATING)


def test_a_row_maximum_needs_no_copy(target):
    sch, warp, tile = product_then("C[vi] = T.max(C[vi], acc[vi, vj])", "C[vi] = -999.0")
    sch.reverse_compute_at("out", warp)
    sch.tensorize(tile, "mma")
    check(sch, target, [A, B], ACC.max(1))


def test_warps_cannot_reduce_into_registers():
    sch = schedule(
        {"A": (64, 8), "C": (8,)},
        {"X": (64, 8)},
        nest("X", {"i": 64, "j": 8}, "X[vi, vj] = A[vi, vj]"),
        nest("C", {"i": 64, "j": 8}, "C[vj] += X[vi, vj]", "RS", "C[vj] = 0.0"),
    )
    sch.cache_write("C", 0, "fragment")
    sch.set_scope("X", 0, "fragment")
    sch.merge(*(sch.add_unit_loop(sch.get_loops(name)[0]) for name in "XC"))
    with pytest.raises(lt.ScheduleError, match=r"along i into registers.*different warps"):
        sch.set_layout("X", ("write", 0), accumulator_layout(64, 8, warps=4))
