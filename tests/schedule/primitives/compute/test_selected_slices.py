"""A cache of which data select a slice holds only that slice."""

import numpy as np
import pytest

import looptir as lt
from looptir.script import from_source
from tests.parser.test_run_time import run
from tests.support.backends import GPU_TARGETS

SCRIPT = """
@T.prim_func
def f(
    E: T.Buffer((4, 2), "int32"),
    X: T.Buffer((16, 8)),
    W: T.Buffer((50, 8, 32)),
    Y: T.Buffer((16, 32)),
):
    for i, j, k in T.grid(16, 32, 8):
        with T.block("Y"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                Y[vi, vj] = 0
            Y[vi, vj] += X[vi, vk] * ({})
"""
# How the weights are read, and how many slices a tile of four rows then holds.
CASES = [
    ("W[E[vi // 4, 0], vk, vj]", 1),
    ("W[E[vi // 4, 0], E[vi // 4, 1] % 2 + vk // 2, vj]", 1),
    ("W[E[vi // 4, 1] + vi % 4, vk, vj]", 4),
    ("W[E[vi // 4, 0] - 7, vk, vj] if E[vi // 4, 0] >= 7 else 1.0", 1),
    ("W[E[vi % 4, 0], vk, vj]", 50),
]


def cached(weights):
    sch = lt.Schedule(from_source(SCRIPT.format(weights)))
    i, j, _ = sch.get_loops("Y")
    tile = sch.split(i, [None, 4])[0]
    copy = sch.cache_read("Y", "W", "shared")
    sch.compute_at(copy, tile)
    sch.bind(tile, "blockIdx.x")
    sch.bind(j, "threadIdx.x")
    sch.bind(sch.get_loops(copy)[-1], "threadIdx.x")
    assert len(sch.get_loops(copy)) == 4
    return sch


def arrays():
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype("float32") for shape in [(16, 8), (50, 8, 32)])
    return [np.int32([[49, 3], [0, 46], [7, 0], [7, 9]]), x, w, np.zeros((16, 32), "float32")]


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("weights, slices", CASES)
def test_a_tile_copies_the_slices_that_it_reads(weights, slices, target):
    lt.interpret(from_source(SCRIPT.format(weights)), *(expected := arrays()))
    sch = cached(weights)
    [kernel] = lt.lower(sch, target).programs["main"].kernels
    assert kernel.shared_bytes == slices * (4 if "vk // 2" in weights else 8) * 32 * 4
    run(sch.func, target, *(given := arrays()))
    np.testing.assert_array_equal(given[-1], expected[-1])


def test_a_selector_out_of_range_names_the_array():
    (given := arrays())[0][2, 0] = 50
    with pytest.raises(lt.BoundsError, match="index 50 is out of bounds for axis 0 of W"):
        run(cached(CASES[0][0]).func, "cuda-sim", *given)
