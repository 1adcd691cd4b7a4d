"""decompose_reduction and rfactor."""

import numpy as np
import pytest

from tests.support.block_motion import (
    UNTOUCHED,
    blocks,
    check,
    extents,
    matmul,
    nest,
    numbers,
    refused,
    schedule,
)

A, B = numbers(5, 7), numbers(7, 4)


def test_decompose_copies_the_spatial_loops_and_renumbers_reads():
    sch = matmul(5, 4, 7)
    block = sch.get_block("C")
    i, j, k = sch.get_loops(block)
    (i0, i1), (j0, j1) = sch.split(i, [None, 2]), sch.split(j, [None, 4])
    k0, k1, k2 = sch.split(k, [None, 1, 3])
    sch.reorder(i0, k0, i1, j0, k1, k2, j1)
    init = sch.decompose_reduction(block, k0)
    assert blocks(sch) == ["C_init", "C_update"]
    assert [loop.name for loop in sch.get_loops(init)] == [
        "i_0",
        "i_1_init",
        "j_0_init",
        "j_1_init",
    ]
    assert [region.buffer.name for region in sch.get(block).reads] == ["C", "A", "B"]
    check(sch, [A, B], A @ B)
    with refused(sch, "has no init"):
        sch.decompose_reduction(block, i0)


@pytest.mark.parametrize("step", ["fuse", "blockize", "consumer"])
def test_decompose_after_other_steps(step):
    sch = matmul(5, 4, 7)
    block = sch.get_block("C")
    i, j, k = sch.get_loops(block)
    if step == "fuse":
        sch.split(sch.fuse(j, k), [None, 3])
    elif step == "blockize":
        sch.reorder(k, j)
        block = sch.blockize(j)
    else:
        sch.reverse_compute_at(sch.cache_write(block, 0, "local"), j)
    sch.decompose_reduction(block, i)
    assert blocks(sch)[0] == f"{block.name}_init"
    check(sch, [A, B], A @ B)


def test_decompose_keeps_the_init_of_an_empty_reduction():
    sch = matmul(5, 4, "n", sizes="n")
    sch.decompose_reduction("C", sch.get_loops("C")[0])
    check(sch, [A, B], A @ B)
    check(sch, [A[:, :0], B[:0]], np.zeros((5, 4)))


def test_decompose_refuses_an_outer_reduce_loop():
    sch = matmul(5, 4, 7)
    _, j, k = sch.get_loops("C")
    sch.reorder(k, j)
    with refused(sch, "k feeds a reduce axis and is outside j"):
        sch.decompose_reduction("C", j)


def test_decompose_refuses_a_reduction_that_is_recomputed_under_the_loop():
    sch = schedule(
        {"A": (5, 7), "C": (4,)},
        {"S": (5,)},
        nest("S", {"i": 5, "k": 7}, "S[vi] += A[vi, vk]", "SR", "S[vi] = 0.0"),
        nest("C", {"i": 4}, "C[vi] = S[vi] - S[vi + 1]"),
    )
    sch.compute_at("S", sch.get_loops("C")[0])
    i, window, _ = sch.get_loops("S")
    with refused(sch, "init may run again"):
        sch.decompose_reduction("S", i)
    sch.decompose_reduction("S", window)
    check(sch, [A], -np.diff(A.sum(axis=1)))


def test_decompose_refuses_an_init_whose_input_is_made_in_the_loop():
    sch = matmul(5, 4, 7, init="C[vi, vj] = A[vi, 0]")
    i, j, _ = sch.get_loops("C")
    sch.compute_at(sch.cache_read("C", 0, "local"), j)
    with refused(sch, r'"A_local" writes A_local\[0, 0\] at i=0, j=0 before "C" reads it'):
        sch.decompose_reduction("C", i)


@pytest.mark.parametrize("factor_axis", [0, 1, -1])
@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("factors", [[None, 3], [6, None]], ids=["ragged", "idle parts"])
def test_rfactor_of_a_matmul(factors, which, factor_axis):
    sch = matmul(5, 4, 7, init="C[vi, vj] = 2.0")
    loop = sch.split(sch.get_loops("C")[-1], factors)[which]
    count = sch.get(loop).extent
    partial = sch.rfactor(loop, factor_axis)
    assert blocks(sch) == [partial.name, "C"] == ["C_rf", "C"]
    assert extents(sch, "C") == [5, 4, count]
    assert sch.func.body.allocs[0].shape[factor_axis] == count
    check(sch, [A, B], A @ B + 2)


@pytest.mark.parametrize(
    ("update", "start", "expected"),
    [
        ("T.max(C[vi], A[vi, vk] - 9.0)", "-99.0", (A - 9).max(axis=1)),
        ("T.min(A[vi, vk] + 9.0, C[vi])", "99.0", (A + 9).min(axis=1)),
        ("C[vi] * A[vi, vk]", "1.0", A.prod(axis=1)),
        ("C[vi] - A[vi, vk]", None, UNTOUCHED - A.sum(axis=1)),
    ],
)
def test_rfactor_starts_from_the_operators_identity(update, start, expected):
    block = nest("C", {"i": 5, "k": "n"}, f"C[vi] = {update}", "SR", start and f"C[vi] = {start}")
    sch = schedule({"A": (5, "n"), "C": (5,)}, {}, block, sizes="n")
    sch.rfactor(sch.split(sch.get_loops("C")[1], [None, 4])[1], 0)
    check(sch, [A], expected)


def test_rfactor_refusals():
    block = nest("C", {"i": 5, "k": 7}, "C[vi] = C[vi] * 2.0 + A[vi, vk]", "SR", "C[vi] = 0.0")
    sch = schedule({"A": (5, 7), "C": (5,)}, {}, block)
    with refused(sch, "not associative"):
        sch.rfactor(sch.get_loops("C")[1], 0)
    sch = matmul(5, 4, 7)
    i, _, k = sch.get_loops("C")
    with refused(sch, "choose a reduce loop"):
        sch.rfactor(i, 0)
    with refused(sch, "from -3 to 2"):
        sch.rfactor(k, 3)
    sch.compute_at(sch.cache_read("C", 0, "local"), k)
    with refused(sch, "holds more than loops around one block"):
        sch.rfactor(k, 0)


def test_a_reduction_is_still_one_after_its_output_is_tiled_and_blockized():
    sch = matmul(4, 4, 4)
    sch.cache_write("C", 0, "local")
    sch.transform_layout("C", ("write", 0), lambda i, j: (i // 2, j, i % 2))
    i, j, k = sch.get_loops("C")
    (i0, i1), (k0, k1) = sch.split(i, [None, 2]), sch.split(k, [None, 2])
    sch.reorder(i0, j, k0, k1, i1)
    sch.blockize(i1)
    sch.reorder(k1, k0)
    a = numbers(4, 4)
    check(sch, [a, a], a @ a)
