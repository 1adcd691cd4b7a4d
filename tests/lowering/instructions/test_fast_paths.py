"""A cheap test picks shorter work on a tile, and both sides give the same values."""

import numpy as np

from looptir.ir import stmt
from tests.lowering.passes import around, calls, nodes
from tests.support.fragments import agrees_with_the_interpreter, on_tile, results


def test_a_tile_that_lies_inside_its_mask_skips_the_test(target):
    func = on_tile("""
    for step in range(4):
        for i, j in T.grid(16, 16): C[i, j] += X[i, j] if step * 16 + j <= 32 + i else 0.0
    """)
    [branch] = nodes(around("add_fast_paths", func)[1], stmt.If)
    assert str(branch.condition) == "step < 2"
    assert str(nodes(branch.then, stmt.Store)[0].value) == "C[i, j] + X[i, j]"
    agrees_with_the_interpreter(func, target)


def test_a_warp_skips_a_rescale_whose_factors_are_all_one(target):
    body = """
    for i in range(64): r[i] = 2.0 if i == 27 else 1.0
    for i, j in T.grid(64, 16): X[i, j] *= r[i]
    for i, j in T.grid(64, 16): C[i, j] = X[i, j]
    """
    func = on_tile(body, warps=4)
    assert calls(around("add_fast_paths", func)[1]) == ["warp_all"]
    agrees_with_the_interpreter(func, target)


def test_an_exponent_is_one_fma_unless_its_offset_is_large(target):
    body = """
    for i in range(64): r[i] = A[i, 0] * 0.3
    for i, j in T.grid(64, 16): Y[i, j] = T.exp(X[i, j] * 0.3 - r[i])
    for i, j in T.grid(64, 16): C[i, j] = Y[i, j]
    """
    func = on_tile(body, warps=4, fast_math=True)
    *_, power, _ = nodes(around("add_fast_paths", func)[1], stmt.Store)
    assert power.value.args[0].op == "fma"
    a = np.random.default_rng(0).standard_normal((64, 16), "float32")
    a[20], a[50] = 3e9, -1e30  # Two of the four warps mend their tile.
    np.testing.assert_allclose(results(func, target, a), results(func, None, a), rtol=2e-6)


def test_a_tanh_is_a_series_while_its_arguments_are_small(target):
    body = "for i, j in T.grid(64, 16): C[i, j] = T.tanh(X[i, j])"
    func = on_tile(body, warps=4, fast_math=True)
    assert calls(around("add_fast_paths", func)[1]) == ["warp_all"]
    a = np.linspace(-0.55, 0.55, 1024, dtype="float32").reshape(64, 16)
    a[20, :3] = 0.9, -np.inf, np.nan
    np.testing.assert_allclose(results(func, target, a), results(func, None, a), rtol=4e-7)
