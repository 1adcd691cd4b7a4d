"""Steps that TVM documents as legal, each beside an illegal one of its kind."""

import pytest

from tests.support.block_motion import blocks, check, nest, numbers, refused, schedule

A = numbers(8, 8)
SQUARE, IJ = (8, 8), {"i": 8, "j": 8}


@pytest.mark.parametrize("value", ["A[vi, vj]", "A[vi, vj] + a"])
def test_reorder_of_tiles_that_overlap(value):
    tiles = f"""
    for a, b, j in T.grid(3, 4, 8):
        with T.block("B"):
            vi, vj = T.axis.spatial(8, a * 2 + b), T.axis.spatial(8, j)
            B[vi, vj] = {value}
    """
    sch = schedule({"A": SQUARE, "B": SQUARE}, {}, tiles)
    a, b, _ = sch.get_loops("B")
    if value.endswith("a"):
        with refused(sch, "other way round"):
            sch.reorder(b, a)
    else:
        sch.reorder(b, a)
        check(sch, [A], A)


@pytest.mark.parametrize("consumers", [None, ["C", "D"]])
def test_cache_read_for_readers_in_and_after_the_writers_loop(consumers):
    stages = (
        nest("B", IJ, "B[vi, vj] = A[vi, vj] * 2"),
        nest("C", IJ, "C[vi, vj] = B[vi, vj] + 1"),
        nest("D", IJ, "D[vi, vj] = B[vj, vi]"),
    )
    sch = schedule(dict.fromkeys("ACD", SQUARE), {"B": SQUARE}, *stages)
    sch.reverse_compute_at("C", sch.get_loops("B")[0])
    sch.cache_read("C", 0, "global", consumers)
    assert blocks(sch) == ["B", "B_global", "C", "D"]
    assert [sch.get(sch.get_block(x)).reads[0].buffer.name for x in "CD"] == ["B_global"] * 2
    sch.cache_write("B", 0, "local", ["B"])
    check(sch, [A], 2 * A + 1, 2 * A.T)


@pytest.mark.parametrize("value", ["B[vj, vi + 1]", "B[vj, vi + 1] + 1"])
def test_a_reduction_accumulates_in_place_of_a_copy(value):
    update = "B[vi, vj] += A[vi, vk] * A[vk, vj]"
    product = nest("B", {**IJ, "k": 8}, update, "SSR", "B[vi, vj] = 1.0")
    copy = nest("C", {"i": 7, "j": 8}, f"C[vi, vj] = {value}")
    sch = schedule({"A": SQUARE, "C": (7, 8)}, {"B": SQUARE}, product, copy)
    if value.endswith("1"):
        with refused(sch, "is a reduction"):
            sch.reverse_compute_inline("C")
    else:
        sch.reverse_compute_inline("C")
        assert blocks(sch) == ["B"]
        check(sch, [A], (A @ A + 1).T[1:])


@pytest.mark.parametrize("again", ["first", "At[0]"])
def test_a_name_from_outside_a_loop_has_one_value_in_it(again):
    walk = f"""
    for n in range(2):
        At[0] = n * 4
        first: T.int32 = At[0]
        At[0] = 1
        for i in range(4):
            with T.block("B"):
                vi = T.axis.spatial(4, i)
                B[first + vi] = B[{again} + vi] + 1
    """
    sch = schedule({"B": (8,)}, {"At": ((1,), "int32")}, walk)
    if again == "first":
        sch.parallel(sch.get_loops("B")[1])
        check(sch, [A[0]], A[0] + 1)
    else:
        with refused(sch, "depends on data"):
            sch.parallel(sch.get_loops("B")[1])
