"""`cache_term`: a reduction's term in a buffer, which later blocks share."""

import numpy as np
import pytest

from tests.support.block_motion import check, nest, node, numbers, refused, schedule
from tests.support.schedules import assert_replays

X, GRID = numbers(3, 3), {"i": 3, "j": 3}
LOWER = np.tri(3, dtype=bool)


def program(term, later, *between):
    peak = nest("M", GRID, f"M[vi] = T.max(M[vi], {term})", "SR", "M[vi] = -99.0")
    params = {"X": (3, 3), "M": (3,), "Y": (3, 3)}
    return schedule(params, {}, peak, *between, nest("Y", GRID, f"Y[vi, vj] = {later}"))


@pytest.mark.parametrize(
    ("later", "value", "is_shared"),
    [
        ("X[vi, vj] * 2.0 - M[vi]", X * 2 - (X * 2).max(1, keepdims=True), True),
        ("X[vj, vi] * 2.0", X.T * 2, True),
        ("X[vi, vj] * 3.0", X * 3, False),
        ("X[vi, 2 - vj] * 2.0", X[:, ::-1] * 2, False),
    ],
)
def test_a_later_block_reads_only_the_same_value(later, value, is_shared):
    sch = program("X[vi, vj] * 2.0", later)
    sch.cache_term("M")
    assert ("M_term" in str(node(sch, "Y").body)) == is_shared
    check(sch, [X], (X * 2).max(1), value)
    assert_replays(sch)


@pytest.mark.parametrize(("test", "kept"), [("vj <= vi", LOWER), ("vi <= vj", LOWER.T)])
def test_a_masked_term_serves_only_under_its_mask(test, kept):
    term = "T.if_then_else(vj <= vi, X[vi, vj] * 2.0, -99.0)"
    sch = program(term, f"T.if_then_else({test}, X[vi, vj] * 2.0 + 1.0, 0.0)")
    sch.cache_term("M")
    assert ("M_term" in str(node(sch, "Y").body)) == (kept is LOWER)
    check(sch, [X], np.where(LOWER, X * 2, -99).max(1), np.where(kept, X * 2 + 1, 0))


def test_nothing_is_shared_once_an_input_changes():
    sch = program("X[vi, vj] * 2.0", "X[vi, vj] * 2.0", nest("X", GRID, "X[vi, vj] = 1.0"))
    sch.cache_term("M")
    assert "M_term" not in str(node(sch, "Y").body)


def test_refusals():
    sch = program("X[vi, vj]", "X[vi, vj]")
    with refused(sch, "does not combine one element with a term"):
        sch.cache_term("Y")
    sch.split(sch.get_loops("M")[1], [None, 2])
    with refused(sch, "one whole loop for each axis"):
        sch.cache_term("M")
