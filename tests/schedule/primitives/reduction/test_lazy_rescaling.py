"""`rolling_update` beside a decomposed maximum, and with a shift that follows it late."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from looptir import te
from tests.support import dependent_sums as sums
from tests.support.block_motion import blocks, node, predicate, refused
from tests.support.dependent_sums import Formula, inputs, later_sums, result_of
from tests.support.schedules import assert_replays, assert_well_formed


def rolled(sch, headroom, rows_inside=False):
    i, j = sch.get_loops("R")
    steps, _ = sch.split(j, [None, 4])
    if rows_inside:
        sch.reorder(steps, i)
    sch.decompose_reduction("R", steps)
    for name in later_sums(sch):
        sch.rolling_update(name, i if rows_inside else steps, headroom)
    return sch


@pytest.mark.parametrize(("headroom", "spread"), [(1, 3), (4, 3), (256, 40)])
@pytest.mark.parametrize("formula", sums.FORMULAS)
def test_each_formula_keeps_its_value(formula, headroom, spread):
    result, reference = formula(f := Formula(4, te.var("n") if headroom == 4 else 14))
    sch, arrays = rolled(f.schedule(result), headroom, headroom == 4), inputs(4, 14, spread=spread)
    exact = reference(*(x.astype("float64") for x in arrays))
    assert_allclose(result_of(sch.func, arrays), exact, 1e-4, 1e-4)
    assert_well_formed(sch.func)
    assert_replays(sch)


def test_the_sums_share_one_shift_and_no_block_skips_an_iteration():
    f = Formula(4, 16)
    sch = rolled(f.schedule(sums.divided_before(f, "float16")[0]), 256)
    assert [name for name in blocks(sch) if "shift" in name] == [
        "R_shift_init",
        "R_shift_previous",
        "R_shift",
    ]
    assert not any(predicate(sch, name) for name in blocks(sch))
    assert str(node(sch, "R_shift").body).count(f"{np.float32(np.log(256))!s} <") == 1


def test_an_exponential_that_is_written_twice_is_computed_once():
    f = Formula(4, 16)
    top = f.fold("R", lambda i, j: f.x[i, j], te.max)
    total = f.fold("L", lambda i, j: te.exp(f.x[i, j] - top[i]))
    sch = rolled(f.schedule(f.times_v(lambda i, j: te.exp(f.x[i, j] - top[i]) / total[i])), 1)
    assert [name for name in blocks(sch) if "exp(X" in str(node(sch, name).body)] == [
        "L_exp_rolling"
    ]


def test_padded_keys_are_masked_once():
    f, arrays = Formula(4, 14), inputs(4, 14)
    result, reference = sums.divided_before(f)
    sch = f.schedule(result)
    for name in "EP":
        sch.compute_inline(name)
    sch.pad_axis("R", 1, 4)
    sch.cache_term("R")
    rolled(sch, 256)
    assert "< 14" not in str(node(sch, "L").body) + str(node(sch, "O").body)
    assert_allclose(result_of(sch.func, arrays), reference(*arrays), 1e-4, 1e-4)


def test_refusals():
    f = Formula(4, 16)
    sch = f.schedule(sums.divided_before(f, "float16")[0])
    steps, _ = sch.split(sch.get_loops("R")[1], [None, 4])
    with refused(sch, 'decompose_reduction "R" first'):
        sch.rolling_update("L", steps, 256)
    with refused(sch, "headroom must be at least 1"):
        sch.rolling_update("L", steps, 0)
    sch.decompose_reduction("R", steps)
    sch.rolling_update("L", steps, 100_000)
    with refused(sch, "may leave the range of its type"):
        sch.rolling_update("O", steps, 100_000)
