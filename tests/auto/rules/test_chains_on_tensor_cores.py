"""Chains on wgmma and mma: their tiles, their sizes and their largest scores."""

import math
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

import looptir as lt
from looptir import ops
from looptir.auto.cost import chain_tiles
from looptir.auto.cost.chain_tiles import ChainConfig
from tests.support.attention import Variant, check_values
from tests.support.backends import build

HOPPER = "cuda -arch=sm_90a"
ON_HOPPER = ["cuda-sim -arch=sm_90a", pytest.param("cuda", marks=pytest.mark.gpu)]


def attention(batch, heads, groups, queries, keys, size, dtype="bfloat16", **options):
    q = ops.placeholder((batch, heads, queries, size), dtype, "q")
    k, v = (ops.placeholder((batch, groups, keys, size), dtype, name) for name in "kv")
    return ops.function([q, k, v], ops.attention(q, k, v, **options))


@pytest.mark.parametrize(
    "sizes", [(1, 32, 32, 16001, 16001, 64), (300, 64, 4, 3, 90001, 128)], ids=str
)
def test_more_scores_than_32_bits_count_are_padded_too(sizes):
    sch = lt.auto_schedule(attention(*sizes), HOPPER)
    assert "refused:" not in sch.explain()
    assert not lt.lower(sch, HOPPER).programs["main"].workspace


def test_gradients_of_wide_heads_store_no_scores():
    variant = Variant(backward=True, queries=9000, keys=9000, size=256, value_size=256)
    workspace = lt.lower(lt.auto_schedule(variant.func, HOPPER), HOPPER).programs["main"].workspace
    assert sum(math.prod(map(int, buffer.shape)) for buffer in workspace) == 9000


def test_no_thread_block_gets_only_the_long_tiles_of_a_mask():
    sch = lt.auto_schedule(attention(32, 32, 32, 333, 333, 128, causal=True), HOPPER)
    [blocks] = re.findall(r"T.thread_binding\((\d+), thread=\"blockIdx.x", sch.func.script())
    assert int(blocks) % math.ceil(333 / 128)


@pytest.mark.parametrize("target", ON_HOPPER)
def test_queries_keep_their_registers_when_the_weights_need_as_many(target, monkeypatch):
    config = ChainConfig(2, 64, in_registers=True, rotated=False)
    monkeypatch.setattr(chain_tiles, "configs", lambda *_: [config])
    variant = Variant(queries=128, keys=320)
    sch = lt.auto_schedule(variant.func, target)
    assert f"wgmma, {config}" in sch.explain()
    module = build(sch, target)
    assert "keep_registers<16>" in module.get_source()
    check_values(variant, module)


@pytest.mark.parametrize("target", ON_HOPPER)
@pytest.mark.parametrize("causal", [False, True])
def test_scores_of_any_size_give_a_softmax(target, causal):
    func = attention(1, 1, 1, 64, 256, 48, causal=causal)
    module = build(lt.auto_schedule(func, target), target)
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 1, n, 48)) for n in (64, 256, 256))
    q *= np.logspace(0, 36, 64)[:, None]
    q, k, v = (x.astype(bfloat16) for x in (q, k, v))
    module(q, k, v, out := np.empty_like(q))
    scores = q.astype("float64") @ k.astype("float64").mT / math.sqrt(48)
    scores = np.where(np.tri(64, 256, 0 if causal else 256), scores, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    exact = weights @ v.astype("float64") / weights.sum(3, keepdims=True)
    np.testing.assert_allclose(out.astype("float64"), exact, atol=2e-2)
