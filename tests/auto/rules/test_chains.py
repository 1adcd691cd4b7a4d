"""Chains: what is recognised as one, and the rules for the CPU and for CUDA cores."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import looptir as lt
from looptir import ops, te
from looptir.script import tir as T
from tests.support.attention import Variant, check_values
from tests.support.backends import build

pytestmark = pytest.mark.filterwarnings("ignore::looptir.TensorCoreWarning")
SIMULATOR = "cuda-sim -arch=sm_80"


def placeholders(dtype="float32", **shapes):
    return [ops.placeholder(shape, dtype, name) for name, shape in shapes.items()]


Q, K, V = QKV = placeholders(Q=(2, 3, 5, 4), K=(2, 3, 7, 4), V=(2, 3, 7, 4))
SCORES = Q @ ops.transpose(K, (0, 1, 3, 2))
A, B, C = ABC = placeholders(A=(3, 4), B=(4, 130), C=(130, 2))
POWERS = ops.exp(SCORES)
# Each with its inputs, its results, and how many chains it has.
SPELLINGS = {
    "scaled queries": (QKV, [ops.softmax((Q * 0.5) @ ops.transpose(K, (0, 1, 3, 2))) @ V], 1),
    "one input": ([Q], [ops.softmax(Q @ ops.transpose(Q, (0, 1, 3, 2))) @ Q], 1),
    "einsum": (
        QKV,
        [ops.einsum("hbji,bhjd->bihd", ops.softmax(ops.einsum("bhid,bhjd->hbji", Q, K), 2), V)],
        1,
    ),
    "merged batch": (QKV, [ops.softmax(SCORES.reshape(6, 5, 7)) @ V.reshape(6, 7, 4)], 1),
    "flat rows": (QKV, [ops.softmax(SCORES.reshape(30, 7)).reshape(2, 3, 5, 7) @ V], 1),
    "log_softmax": (QKV, [ops.exp(ops.log_softmax(SCORES)) @ V], 1),
    "no maximum": (QKV, [POWERS / ops.sum(POWERS, -1, keepdims=True) @ V], 1),
    "the maximum too": (QKV, [ops.max(SCORES, -1), ops.softmax(SCORES) @ V], 1),
    "shared keys": (QKV, [ops.softmax(Q @ ops.transpose(K[:, :1], (0, 1, 3, 2))) @ V], 1),
    "relu": (ABC, [ops.relu(A @ B) @ C], 1),
    "rows and columns": (QKV[:2], [ops.logsumexp(SCORES, 2), ops.logsumexp(SCORES, 3)], 2),
    "weights as a result": (QKV, [(P := ops.softmax(SCORES)) @ V, P], 0),
    "a short MLP": (QKV, [ops.relu(SCORES) @ V], 0),
    "one row": (QKV, [ops.attention(Q[:, :, :1], K, V)], 0),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    inputs, results, chains = SPELLINGS[name]
    func, rng = ops.function(inputs, results), np.random.default_rng(0)
    sch = lt.auto_schedule(func, "c")
    assert sch.explain().count("a chain of") == chains
    assert "refused" not in sch.explain()
    plain = [rng.standard_normal(tuple(map(int, x.shape)), "float32") for x in func.buffers]
    fused = [array.copy() for array in plain]
    lt.interpret(func, *plain)
    lt.build(sch, "c")(*fused)
    for got, wanted in zip(fused, plain, strict=True):
        assert_allclose(got, wanted, 1e-4, 1e-4)


@T.prim_func
def as_in_c(Q: T.Buffer((9, 4)), K: T.Buffer((9, 4)), V: T.Buffer((9, 4)), Out: T.Buffer((9, 4))):
    S = T.alloc_buffer((9, 9))
    M = T.alloc_buffer((9,))
    L = T.alloc_buffer((9,))
    for i in range(9):
        for j in range(9):
            S[i, j] = 0
            for d in range(4):
                S[i, j] += Q[i, d] * K[j, d]
        M[i] = T.float32("-inf")
        for j in range(9):
            if j <= i:
                M[i] = T.max(M[i], S[i, j])
        L[i] = 0
        for j in range(9):
            S[i, j] = T.if_then_else(j <= i, T.exp(S[i, j] - M[i]), 0)
            L[i] += S[i, j]
        for d in range(4):
            Out[i, d] = 0
            for j in range(9):
                Out[i, d] += S[i, j] * V[j, d]
            Out[i, d] /= L[i]


def test_loops_that_store_and_sum_at_once():
    sch = lt.auto_schedule(as_in_c, "c")
    assert not lt.lower(sch, "c").programs["main"].workspace
    q, k, v, out = np.random.default_rng(0).standard_normal((4, 9, 4), "float32")
    lt.build(sch, "c")(q, k, v, out)
    powers = np.tril(np.exp(q @ k.T))
    assert_allclose(out, powers / powers.sum(1, keepdims=True) @ v, 1e-4, 1e-5)


SMALL = {"dtype": "float32", "queries": 19, "keys": 70, "size": 12, "value_size": 20}


@T.prim_func
def row_by_row(Q: T.Buffer((9, 4)), K: T.Buffer((9, 4)), V: T.Buffer((9, 4)), Y: T.Buffer((9, 4))):
    s = T.alloc_buffer((9,))
    peak, total, acc = T.alloc_buffer(()), T.alloc_buffer(()), T.alloc_buffer(())
    for i in range(9):
        peak[()] = T.float32("-inf")
        for j in range(9):
            s[j] = 0
            for d in range(4):
                s[j] += Q[i, d] * K[j, d]
            if j > i:
                s[j] = T.float32("-inf")
            peak[()] = T.max(peak[()], s[j])
        total[()] = 0
        for j in range(9):
            s[j] = T.exp(s[j] - peak[()])
            total[()] += s[j]
        for d in range(4):
            acc[()] = 0
            for j in range(9):
                acc[()] += s[j] * V[j, d]
            Y[i, d] = acc[()] / total[()]


def test_one_row_of_scratch_and_a_mask_by_if():
    sch = lt.auto_schedule(row_by_row, "c")
    assert sch.explain().count("a chain of") == 1
    q, k, v = np.random.default_rng(0).standard_normal((3, 9, 4), "float32")
    lt.build(sch, "c")(q, k, v, out := np.empty_like(q))
    weights = np.exp(q @ k.T) * np.tri(9)
    assert_allclose(out, weights @ v / weights.sum(1, keepdims=True), 1e-4, 1e-5)


def test_a_log_softmax_that_is_only_gathered_from_is_not_stored():
    x, w = placeholders(X=(5, 30), W=(70, 30))
    labels = ops.placeholder((5, 1), "int64", "labels")
    picked = ops.gather(ops.log_softmax(ops.dense(x, w)), 1, labels)
    sch = lt.auto_schedule(ops.function([x, w, labels], picked), "c")
    assert all(70 not in b.shape for b in lt.lower(sch, "c").programs["main"].workspace)
    rng, chosen = np.random.default_rng(0), np.array([[0], [69], [7], [3], [40]])
    x, w = (rng.standard_normal(shape, "float32") for shape in [(5, 30), (70, 30)])
    lt.build(sch, "c")(x, w, chosen, out := np.zeros((5, 1), "float32"))
    logits = x.astype("float64") @ w.T
    exact = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    assert_allclose(out, np.take_along_axis(exact, chosen, 1), 1e-5)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda s: ops.logsumexp(s[:, :2049], 1), "only a part"),
        (lambda s: ops.mean(ops.log_softmax(s)), "besides the reductions"),
    ],
)
def test_logits_that_stay_in_memory_give_a_warning(loss, cause):
    x, w = placeholders(X=(2048, 8), W=(2056, 8))
    with pytest.warns(lt.FusionWarning, match=cause):
        lt.auto_schedule(ops.function([x, w], loss(ops.dense(x, w))), SIMULATOR)


def test_a_projection_is_not_taken_for_scores():
    x, w = placeholders(X=(1, 1, 65536, 8), W=(96, 8))
    y = ops.dense(x, w)
    q, k, v = (y[..., n : n + 32] for n in (0, 32, 64))
    with warnings.catch_warnings():
        warnings.simplefilter("error", lt.FusionWarning)
        sch = lt.auto_schedule(ops.function([x, w], ops.attention(q, k, v)), "c")
    assert sch.explain().count("a chain of") == 1


VARIANTS = {
    "window": Variant(
        **SMALL, pattern="causal window", span=5, lse=True, symbolic=True, guard="max"
    ),
    "in place": Variant("in place", **SMALL, divided="before", changes=("bias",), merged=True),
    "backward": Variant(backward=True, **SMALL, group=2, pattern="causal", layout="bshd"),
    "decoding": Variant("ops.attention", **SMALL | {"queries": 1, "keys": 4100}, group=3, lse=True),
}


@pytest.mark.parametrize("target", ["c", SIMULATOR, pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", VARIANTS)
def test_float32_attention_is_fused(name, target):
    variant = VARIANTS[name]
    sch = lt.auto_schedule(variant.func, target)
    text = sch.explain()
    assert text.count("a chain of") == 1 + variant.backward
    assert "refused" not in text
    if name == "decoding":
        assert " parts" in text
        assert target == "c" or text.count("chosen:") == 2
    elif not variant.backward:
        assert not lt.lower(sch, target).programs["main"].workspace
    check_values(variant, build(sch, target))


@pytest.mark.parametrize("target", ["c", SIMULATOR])
def test_cross_entropy_stores_no_logits_and_checks_its_labels(target):
    x, w = placeholders(X=(5, 300), W=(70, 300))
    labels = ops.placeholder((5,), "int64", "labels")
    loss = ops.cross_entropy(ops.dense(x, w), labels, reduction="none")
    sch = lt.auto_schedule(ops.function([x, w, labels], loss), target)
    assert all(len(x.shape) == 1 for x in lt.lower(sch, target).programs["main"].workspace)
    rng, chosen = np.random.default_rng(0), np.array([0, 69, -100, 3, 40])
    x, w = (rng.standard_normal(shape, "float32") / 4 for shape in [(5, 300), (70, 300)])
    (module := lt.build(sch, target))(x, w, chosen, out := np.zeros(5, "float32"))
    logits = x.astype("float64") @ w.T
    losses = np.logaddexp.reduce(logits, 1) - logits[range(5), chosen.clip(0)]
    assert_allclose(out, losses * (chosen >= 0), 1e-5)
    with pytest.raises(lt.LooptirError, match="70"):
        module(x, w, chosen + 1, out)


def test_the_trace_replays():
    sch = lt.auto_schedule(func := VARIANTS["backward"].func, SIMULATOR)
    lt.Trace.from_json(sch.trace.as_json()).apply_to_schedule(again := lt.Schedule(func))
    assert again.func.script() == sch.func.script()


def test_a_wide_mlp_is_left_alone_without_a_warning():
    x, up, down = inputs = placeholders("float16", X=(4096, 512), U=(512, 2048), D=(2048, 512))
    with warnings.catch_warnings():
        warnings.simplefilter("error", lt.FusionWarning)
        sch = lt.auto_schedule(ops.function(inputs, ops.gelu(x @ up) @ down), "c")
    assert "a chain" not in sch.explain()


def test_stored_scores_give_a_warning_with_the_cause():
    inputs = placeholders("float16", **dict.fromkeys("QKV", (1, 1, te.var("n"), 512)))
    with pytest.warns(lt.FusionWarning, match='"attention_qk" go to memory.*a width of 256'):
        lt.auto_schedule(ops.function(inputs, ops.attention(*inputs)), "c")
    q, k, v = inputs = placeholders("float16", Q=(2048, 8), K=(8, 2048), V=(2048, 8))
    powers = ops.exp(ops.matmul(q, k, out_dtype="float32"))
    weights = (powers / ops.sum(powers, -1, keepdims=True)).astype("float16")
    with pytest.warns(lt.FusionWarning, match="may leave the range of its type.*use bfloat16"):
        lt.auto_schedule(ops.function(inputs, weights @ v), "c")
