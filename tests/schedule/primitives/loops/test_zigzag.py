"""zigzag."""

import numpy as np
import pytest

from looptir.ir.analysis.access import Site, accesses, by_buffer
from looptir.ir.analysis.coverage import is_overwritten
from looptir.ir.analysis.instances import evaluate_at
from looptir.ir.scalar import evaluate
from looptir.schedule import Schedule
from tests.support.backends import build
from tests.support.schedules import (
    assert_multiplies,
    assert_refused,
    assert_well_formed,
    matmul,
    program,
    symbolic_matmul,
)


@pytest.mark.parametrize("order", [[1, 0], [4, 0, 3, 1, 2], [5, 0, 4, 1, 3, 2]])
def test_it_takes_from_both_ends_in_turn(order):
    sch = Schedule(matmul(len(order), 2, 2))
    i = sch.get_loops("C")[0]
    sch.zigzag(i)
    row, var = sch.get(sch.get_block("C")).block.axes[0].value, sch.get(i).loop_var
    assert evaluate_at(row, {var: np.arange(len(order))}).tolist() == order
    assert [evaluate(row, {var: n}) for n in range(len(order))] == order


def persistent(func):
    sch = Schedule(func)
    i, j, _ = sch.get_loops("C")
    (row, i), (col, j) = sch.split(i, [None, 2]), sch.split(j, [None, 2])
    sch.reorder(col, row, i, j)
    sch.zigzag(row)
    wave, sm, pair = sch.split(sch.fuse(col, row), [None, 4, 2])
    sch.reorder(sm, wave)
    sch.reverse_compute_at(sch.cache_write("C", 0, "local"), j)
    sch.compute_at(sch.cache_read("C", 0, "shared"), pair)
    sch.bind(sm, "blockIdx.x")
    sch.bind(i, "threadIdx.x")
    return sch


@pytest.mark.parametrize("size", [(9, 5, 2), (9, 2, 2), (1 << 20, 1 << 10, 2), None])
def test_the_analyses_see_a_bijection(size):
    sch = persistent(matmul(*size) if size else symbolic_matmul())
    assert_well_formed(sch.func)
    if not size or size[0] < 10:
        assert_multiplies(sch, *(size or (9, 5, 2)))
    found = by_buffer(accesses(sch.func.body, Site.of(sch.func)))
    assert is_overwritten(sch.func, found[sch.func.params[2]])


def test_a_kernel_computes_the_tile_once(target):
    module = build(persistent(matmul(9, 5, 3)), target)
    assert module.get_source().count(" tile = ") == 1
    a, b = (np.arange(n * 3, dtype="float32").reshape(n, 3) % 5 for n in (9, 5))
    c = np.full((9, 5), np.nan, "float32")
    module(a, b.T.copy(), c)
    np.testing.assert_array_equal(c, a @ b.T)


def test_a_reduction_does_not_follow_it_past_its_init():
    body = """
        B = T.alloc_buffer((6,))
        for j in range(6):
            with T.block("B"):
                v = T.axis.spatial(6, j)
                B[v] = A[v] + 1
        for k in range(6):
            with T.block("C"):
                v = T.axis.reduce(6, k)
                with T.init():
                    C[0] = 0
                C[0] += B[v]
        """
    sch = Schedule(program("A: 6; C: 1", body))
    sch.zigzag(j := sch.get_loops("B")[0])
    assert_refused(sch, "order in which", "reverse_compute_at", "C", j)


def test_an_ordered_update_does_not_follow_a_raster_either():
    body = """
        B = T.alloc_buffer((4, 4))
        for i, j in T.grid(4, 4):
            with T.block("B"):
                vi, vj = T.axis.remap("SS", [i, j])
                B[vi, vj] = A[vi, vj] + 1
        for i, j in T.grid(4, 4):
            with T.block("C"):
                vi, vj = T.axis.remap("RR", [i, j])
                C[0] = B[vi, vj] - C[0]
        """
    sch = Schedule(program("A: 4, 4; C: 1", body))
    tile = sch.rasterize(*sch.get_loops("B"), 2)
    assert_refused(sch, "order in which", "reverse_compute_at", "C", tile)


def test_iterations_must_be_independent():
    body = """
        for i in range(7):
            with T.block("scan"):
                v = T.axis.spatial(7, i)
                A[v + 1] = A[v] + 1
        """
    sch = Schedule(program("A: 8", body))
    assert_refused(sch, "are independent", "zigzag", sch.get_loops("scan")[0])
    sch = Schedule(matmul(2, 2, 4))
    assert_refused(sch, "are independent", "zigzag", sch.get_loops("C")[2])
