"""The hand schedules of attention compute what NumPy does."""

import math

import ml_dtypes
import numpy as np
import pytest

import looptir as lt
from examples.attention.program import Problem
from examples.attention.with_wgmma import Config, schedule_online, schedule_textbook
from looptir.target.nvrtc import compile_cuda

PLAIN = {"fast_math": False, "rotate": False, "ping_pong": False, "lazy": False}


@pytest.mark.parametrize(
    ("schedule", "causal", "config"),
    [
        (schedule_textbook, True, Config(keys=64)),
        (schedule_textbook, False, Config(keys=64, q_in_registers=False, **PLAIN)),
        (schedule_online, True, Config(keys=64, stages=3)),
        (schedule_online, False, Config(keys=64, cluster=2)),
    ],
)
def test_attention(target, schedule, causal, config):
    p = Problem(3, 256, 64, causal)
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, *p.shape)).astype(ml_dtypes.bfloat16)
    k[:, 130] *= 16  # Some rows' maxima jump, so even a lazy schedule rescales.
    out = np.full_like(q, np.nan)
    lt.build(schedule(p, config, sm_count=2 * config.cluster), target)(q, k, v, out)

    scores = q.astype("float64") @ k.astype("float64").swapaxes(1, 2) / math.sqrt(p.size)
    scores = np.where(np.tri(p.length, dtype=bool) | (not causal), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = weights / weights.sum(-1, keepdims=True) @ v.astype("float64")
    np.testing.assert_allclose(out.astype("float64"), expected, atol=2e-2)


def test_the_rotated_wgmmas_stay_asynchronous_and_nothing_spills():
    sch = schedule_online(Problem(64, 4096, 128, causal=True), Config(), sm_count=132)
    log = compile_cuda(lt.build(sch, "cuda -arch=sm_90a").get_source(), "sm_90a").log
    assert " 0 bytes spill stores" in log and "serializ" not in log
