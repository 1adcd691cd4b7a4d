"""`recompute`: a copy of a producer for some of its readers."""

import numpy as np
import pytest

import looptir as lt
from tests.support.block_motion import blocks, check, extents, nest, numbers, refused, schedule
from tests.support.schedules import assert_replays

A, B, GRID = numbers(3, 2), numbers(4, 2), {"i": 3, "j": 4}
S = A @ B.T
GEMM = nest("S", GRID | {"k": 2}, "S[vi, vj] += A[vi, vk] * B[vj, vk]", "SSR", "S[vi, vj] = 0.0")


def program(outputs, *nests, **inputs):
    return schedule({"A": (3, 2), "B": (4, 2), **inputs, **outputs}, {"S": (3, 4)}, GEMM, *nests)


def test_a_reader_gets_its_own_gemm_and_an_unread_one_goes():
    readers = (nest(name, GRID, f"{name}[vi, vj] = S[vi, vj] + 1.0") for name in "YZ")
    sch = program({"Y": (3, 4), "Z": (3, 4)}, *readers)
    sch.recompute("Y", "S")
    assert blocks(sch) == ["S", "S_again", "Y", "Z"]
    sch.recompute("Z", "S")
    assert "S" not in blocks(sch)
    check(sch, [A, B], S + 1, S + 1)
    assert_replays(sch)


def gathering(value):
    return program({"Y": (3,)}, nest("Y", {"i": 3}, f"Y[vi] = {value}"), L=((3,), "int64"))


def test_a_gather_computes_only_its_elements_and_keeps_its_guard():
    sch = gathering("T.if_then_else(L[vi] == -100, 7.0, S[vi, L[vi]])")
    assert extents(sch, sch.recompute("Y", "S")) == [3, 2]
    check(sch, [A, B, np.array([3, -100, 0])], np.array([S[0, 3], 7, S[2, 0]]))
    assert_replays(sch)


@pytest.mark.parametrize("label", [4, -1, 2**32])
def test_a_gather_is_still_checked(label):
    sch = gathering("S[vi, L[vi]]")
    sch.recompute("Y", "S")
    with pytest.raises(lt.SimulationError, match="out of bounds"):
        lt.interpret(sch.func, A, B, np.array([0, label, 0]), np.zeros(3, "float32"))


def test_an_update_in_place_gets_its_input_from_another_buffer():
    doubled = nest("twice", GRID, "S[vi, vj] = S[vi, vj] * 2.0")
    sch = program({"Y": (3, 4)}, doubled, nest("Y", GRID, "Y[vi, vj] = S[vi, vj]"))
    with refused(sch, "builds on the old contents of S"):
        sch.recompute("Y", "S")
    with refused(sch, "S changes before the last of the readers"):
        sch.recompute("twice", "S", ["Y"])
    sch.recompute("twice", "S")
    assert blocks(sch) == ["S_again", "twice", "Y"]
    check(sch, [A, B], S * 2)


def test_refusals():
    changed = nest("A", {"i": 3, "k": 2}, "A[vi, vk] = 0.0")
    sch = program(
        {"Y": (3,)}, changed, nest("Y", {"i": 3}, "Y[vi] = S[vi, L[vi]]"), L=((3,), "int32")
    )
    with refused(sch, "A changes between"):
        sch.recompute("Y", "S")
    with refused(sch, "no nest before .* writes L"):
        sch.recompute("Y", "L")
    mirrored = nest("mirror", GRID, "S[vi, vj] = S[vi, 3 - vj]")
    sch = program({}, mirrored)
    with refused(sch, "S changes before"):
        sch.recompute("mirror", "S")
