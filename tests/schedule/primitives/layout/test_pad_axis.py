"""`pad_axis`: one axis, padded in every block along it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import looptir as lt
from looptir import te
from tests.support import dependent_sums as sums
from tests.support.block_motion import blocks, extents, nest, node, refused, schedule
from tests.support.dependent_sums import Formula, inputs, result_of
from tests.support.schedules import assert_replays, assert_well_formed


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("formula", sums.FORMULAS)
def test_each_formula_keeps_its_value_along_both_axes(formula, symbolic):
    f = Formula(*([te.var("m"), te.var("n")] if symbolic else [3, 6]))
    result, reference = formula(f)
    sch, arrays = f.schedule(result), inputs(3, 6)
    sch.pad_axis("R", 1, 4)
    sch.pad_axis("R", 0, 2)
    assert symbolic or extents(sch, "R") == [4, 8]
    assert_allclose(result_of(sch.func, arrays), reference(*arrays), 1e-4, 1e-4)
    assert_well_formed(sch.func)
    assert_replays(sch)


def softmax_times_v():
    f = Formula(3, 6)
    return f.schedule(sums.divided_before(f)[0])


def test_only_reductions_and_loads_from_outside_are_guarded():
    sch = softmax_times_v()
    sch.pad_axis("S", 1, 4)
    assert blocks(sch) == ["S", "R", "E", "L", "P", "V_pad", "O"]
    guarded = [name for name in blocks(sch) if "if_then_else" in str(node(sch, name).body)]
    assert guarded == ["S", "R", "L", "V_pad", "O"]


def test_only_the_listed_blocks_follow():
    sch = softmax_times_v()
    sch.pad_axis("S", 1, 4, ["R"])
    assert [extents(sch, name)[-1] for name in "SREL"] == [8, 8, 6, 6]


def test_an_output_is_cropped():
    sch = softmax_times_v()
    sch.pad_axis("S", 0, 4)
    assert (extents(sch, "O"), extents(sch, "O_pad")) == ([4, 3, 6], [3, 3])


def test_nothing_is_divided_by_the_padding():
    body = "B[vi] = 12 // A[vi]"
    sch = schedule({"A": ((3,), "int32"), "B": ((3,), "int32")}, {}, nest("B", {"i": 3}, body))
    sch.pad_axis("B", 0, 4)
    assert str(node(sch, "B").body.value) == "T.if_then_else(vi < 3, 12 // A[vi], 0)"


def test_a_short_input_is_still_reported():
    body, start = "C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]", "C[vi, vj] = 0.0"
    block = nest("C", {"i": 2, "j": 2, "k": "n"}, body, "SSR", start)
    sch = schedule({"A": (2, "n"), "B": ("m", 2), "C": (2, 2)}, {}, block, sizes="mn")
    sch.pad_axis("C", 2, 4)
    with pytest.raises(lt.SimulationError, match="out of bounds"):
        lt.interpret(sch.func, *(np.ones(x, "float32") for x in [(2, 3), (2, 2), (2, 2)]))


def test_a_buffer_that_data_indexes_cannot_grow():
    sch = schedule(
        {"A": (3,), "I": ((2,), "int32"), "C": (2,)},
        {"B": (3,)},
        nest("B", {"i": 3}, "B[vi] = A[vi] + 1.0"),
        nest("C", {"i": 2}, "C[vi] = B[I[vi]]"),
    )
    with refused(sch, "may be outside B, and would go unreported"):
        sch.pad_axis("B", 0, 4)


def test_refusals():
    sch = softmax_times_v()
    with refused(sch, "has no axis 2"):
        sch.pad_axis("R", 2, 4)
    sch.split(sch.get_loops("R")[1], [None, 2])
    with refused(sch, "has no whole loop of its own"):
        sch.pad_axis("R", 1, 4)
    sch = schedule({"A": (3,)}, {}, nest("A", {"i": 3}, "A[vi] = A[vi] + 1.0"))
    with refused(sch, "builds on the old contents of A"):
        sch.pad_axis("A", 0, 4)
