"""The annotation "fast_math" permits cheaper arithmetic, at little cost in accuracy."""

import numpy as np
import pytest

from looptir.ir import stmt
from tests.lowering.passes import around, nodes
from tests.support.backends import build
from tests.support.fragments import on_tile

SOFTMAX = """
for i in range(16):
    r[i] = -T.infinity("float32")
    s[i] = 0.0
for i, j in T.grid(16, 16): r[i] = T.max(r[i], X[i, j] * 0.375)
for i, j in T.grid(16, 16): Y[i, j] = T.exp({})
for i, j in T.grid(16, 16): s[i] += Y[i, j]
for i, j in T.grid(16, 16): C[i, j] = Y[i, j] / s[i]
"""
LOWEST = np.finfo("float32").min


def last_value(name, body, fast_math=True):
    return str(nodes(around(name, on_tile(body, fast_math=fast_math))[1], stmt.Store)[-1].value)


def test_only_annotated_code_changes():
    body = "for i, j in T.grid(16, 16): C[i, j] = X[i, j] / 4 + A[i, j]"
    assert last_value("hoist_guards", body) == "T.fma(X[i, j], T.float32(0.25), A[i, j])"
    assert last_value("hoist_guards", body, False) == "X[i, j] / 4.0 + A[i, j]"


def test_a_scale_moves_to_the_maximum_that_absorbs_it():
    body = """
    for i, j in T.grid(16, 16): Y[i, j] = X[i, j] * 3
    for i, j in T.grid(16, 16): D[i] = T.max(D[i], Y[i, j])
    """
    assert last_value("sink_scales", body) == "T.max(D[i], Y[i, j] * 3.0)"
    assert last_value("reduce_fragments", body) == "T.max(D[i], D_partial[0, i] * 3.0)"


def scores():
    rng = np.random.default_rng(0)
    for offset, spread in [(0, 1), (0, 10), (600, 1), (1e5, 1), (-1e9, 1), (0, 1e10), (0, 1e37)]:
        yield (rng.standard_normal((16, 16)) * spread + offset).astype("float32")
    special = rng.standard_normal((16, 16)).astype("float32")
    special[0, 3], special[1, 3], special[2], special[3, :9] = np.nan, np.inf, -np.inf, -np.inf
    special[4], special[5, :9], special[6, :9], special[7, 1] = LOWEST, LOWEST, -1e9, -LOWEST
    yield special


@pytest.mark.parametrize(
    ("exponent", "scale"),
    [("X[i, j] * 0.375 - r[i]", 0.375), ("X[i, j] * 0.375 * 0.7 - r[i] * 0.7", 0.375 * 0.7)],
)
def test_a_softmax_has_at_most_twice_the_plain_error_and_the_same_nans(target, exponent, scale):
    mods = [build(on_tile(SOFTMAX.format(exponent), fast_math=x), target) for x in (False, True)]
    for a in scores():
        with np.errstate(invalid="ignore"):
            weights = np.exp((a.astype("float64") - a.max(1, keepdims=True)) * scale)
        exact, errors = weights / weights.sum(1, keepdims=True), []
        for mod in mods:
            mod(a, c := np.empty_like(a), np.empty(16, "float32"))
            np.testing.assert_array_equal(np.isnan(c), np.isnan(exact))
            errors.append(np.linalg.norm(np.nan_to_num(c - exact)))
        assert errors[1] <= 2 * errors[0] + 2**-23 * np.linalg.norm(np.nan_to_num(exact))
