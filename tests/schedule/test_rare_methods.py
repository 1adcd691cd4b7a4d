"""TensorIR's rarely used methods, and habits of its scripts."""

import math

import numpy as np
import pytest

import looptir as lt
from tests.support.block_motion import extents, matmul, nest, numbers, schedule


def assert_multiplies(mod, m, n, k):
    a, b, c = numbers(m, k), numbers(k, n), np.zeros((m, n), "float32")
    mod(a, b, c)
    np.testing.assert_array_equal(c, a @ b)


def test_read_at_and_write_at_place_a_cache_and_replay():
    sch = matmul(4, 6, 5)
    i, j, _ = sch.get_loops("C")
    assert extents(sch, sch.read_at(i, "C", 0, "local")) == [4, 1, 5]
    assert extents(sch, sch.write_at(j, "C", 0, "local")) == [4, 6, 1, 1]
    assert_multiplies(lt.compile(sch.mod, "llvm"), 4, 6, 5)
    again = matmul(4, 6, 5)
    lt.Trace.from_python(str(sch.trace)).apply_to_schedule(again)
    lt.ir.assert_structural_equal(again.mod, sch.mod)


def test_a_refused_read_at_leaves_no_cache():
    sch = matmul(4, 6, 5)
    before = sch.mod
    with pytest.raises(lt.ScheduleError, match="must be a loop"):
        sch.read_at(None, "C", 0, "local")
    assert sch.mod is before and len(sch.trace) == 0


def test_a_partitioned_tile_keeps_its_inner_multiple():
    sch = matmul(96, 2, 2)
    sch.seed(1)
    i = sch.get_loops("C")[0]
    for _ in range(20):
        factors = [sch.get(value) for value in sch.sample_partitioned_tile(i, 4, 2, 16)]
        assert math.prod(factors) == 96 and math.prod(factors[2:]) % 16 == 0
    with pytest.raises(lt.ScheduleError, match="no multiple of 16"):
        sch.sample_partitioned_tile(i, 2, 1, 16, decision=[12, 8])


def test_a_removed_handle_is_dead_and_unsafe_steps_say_what_to_do():
    sch = matmul(2, 2, 2)
    block = sch.get_block("C")
    sch.remove_rv(sch.get_sref(block))
    with pytest.raises(lt.ScheduleError):
        sch.get_loops(block)
    with pytest.raises(lt.ScheduleError, match="dtype in the script"):
        sch.unsafe_set_dtype("C", 0, "float16")


def test_a_function_without_threads_builds_for_the_cpu_by_default():
    mod = lt.build(matmul(2, 3, 4).mod)
    assert mod.target.kind == "c"
    assert_multiplies(mod, 2, 3, 4)


def test_cache_write_of_a_symbolic_reduction_goes_after_the_nest():
    sch = matmul("m", "n", "k", sizes="mnk")
    copy = sch.cache_write("C", 0, "local")
    i, j, _ = sch.get_loops("C")
    assert len(sch.get_loops(copy)) == 2
    _, i = sch.split(i, [None, 4])
    tile, j = sch.split(j, [None, 4])
    sch.reorder(tile, i)
    sch.reverse_compute_at(copy, tile)
    assert_multiplies(lt.build(sch.mod, target="c"), 5, 7, 3)


def test_an_epilogue_folds_into_the_copy_back_of_a_symbolic_reduction():
    sch = schedule(
        {"A": ("m", "k"), "D": ("m",)},
        {"C": ("m",)},
        nest("C", {"i": "m", "k0": "k"}, "C[vi] = C[vi] + A[vi, vk0]", "SR", "C[vi] = 0.0"),
        nest("D", {"i": "m"}, "D[vi] = T.max(C[vi], 0.0)"),
        sizes="mk",
    )
    sch.cache_write("C", 0, "global")
    sch.reverse_compute_inline("D")
    a, d = numbers(5, 3), np.zeros(5, "float32")
    lt.build(sch.mod, target="c")(a, d)
    np.testing.assert_array_equal(d, np.maximum(a.sum(1), 0))
