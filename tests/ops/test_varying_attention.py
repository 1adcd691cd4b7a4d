"""Attention over a paged cache and over ragged batches, beside NumPy's on each sequence."""

import functools
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

import looptir as lt
from looptir import ops, te

HOPPER, AMPERE = "cuda-sim -arch=sm_90a", "cuda-sim -arch=sm_80"
TARGETS = [HOPPER, AMPERE, "c", pytest.param("cuda", marks=pytest.mark.gpu)]


def expected(q, k, v, causal):
    """Of one sequence, as [tokens, heads, size]."""
    q, k, v = (x.astype("float64") for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
    weights = np.exp(np.einsum("ihd,jhd->hij", q, k) / q.shape[2] ** 0.5)
    if causal:
        weights *= np.tri(len(q), len(k), len(k) - len(q))
    weights /= np.maximum(weights.sum(2, keepdims=True), 1e-300)
    return np.einsum("hij,jhd->ihd", weights, v)


def normal(seed, *shape, dtype=bfloat16):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def function(operator, arrays, **options):
    inputs = [ops.placeholder(x.shape, x.dtype.name, f"x{n}") for n, x in enumerate(arrays)]
    return ops.function(inputs, operator(*inputs, **options))


def paged(lengths, queries=1, heads=4, shared=2, page=16, columns=10, size=64, dtype=bfloat16):
    """The arguments, with NaN or a wild number wherever nothing may be read, and the sequences."""
    count = sum(-(-n // page) for n in lengths) + 2
    k, v = np.full((2, count, page, shared, size), np.nan, dtype)
    table = np.full((len(lengths), columns), -(10**9), "int32")
    free, sequences = iter(np.random.default_rng(0).permutation(count - 1) + 1), []
    for b, n in enumerate(lengths):
        table[b, : -(-n // page)] = [next(free) for _ in range(-(-n // page))]
        at = table[b, np.arange(n) // page], np.arange(n) % page
        k[at], v[at] = own = normal(b, 2, n, shared, size, dtype=dtype)
        sequences.append(own)
    q = normal(9, len(lengths), queries, heads, size, dtype=dtype)
    return [q, k, v, table, np.int32(lengths)], sequences


def check_paged(module, arrays, sequences, causal=True):
    module(*arrays, out := np.full_like(arrays[0], np.nan))
    wanted = [expected(q, *own, causal) for q, own in zip(arrays[0], sequences, strict=True)]
    np.testing.assert_allclose(out.astype("float64"), wanted, atol=2e-2, equal_nan=False)


@functools.cache
def decoding(target):
    return lt.compile(function(ops.paged_attention, paged([149, 0, 32, 1])[0]), target)


@pytest.mark.parametrize("target", TARGETS)
def test_only_a_sequence_s_own_tokens_reach_its_result(target):
    check_paged(decoding(target), *paged([149, 0, 32, 1]))


@pytest.mark.parametrize("target", TARGETS[:3])
@pytest.mark.parametrize(
    ("argument", "at", "value", "message"),
    [
        (3, (0, 9), 15, "page outside"),
        (3, (2, 0), -1, "page outside"),
        (4, 1, -1, "negative"),
        (4, 0, 161, "outgrows"),
    ],
)
def test_bad_pages_and_lengths_fail_the_call(target, argument, at, value, message):
    arrays, _ = paged([149, 0, 32, 1])
    arrays[argument][at] = value
    with pytest.raises(lt.LooptirError, match=message):
        decoding(target)(*arrays, np.empty_like(arrays[0]))


@pytest.mark.parametrize(
    ("target", "sizes"),
    [
        (HOPPER, {"queries": 3, "page": 256, "columns": 4}),
        (HOPPER, {"heads": 2, "page": 8, "dtype": "float16"}),
        ("c", {"queries": 0}),
        ("c", {"queries": 5, "page": 3, "columns": 25, "size": 6, "dtype": "float32"}),
        pytest.param("cuda", {"queries": 3, "page": 64, "columns": 32}, marks=pytest.mark.gpu),
    ],
)
def test_queries_heads_and_pages_of_other_sizes(target, sizes):
    arrays, sequences = paged([2, 65], **sizes)
    sch = lt.auto_schedule(function(ops.paged_attention, arrays), target)
    if arrays[0].size:
        assert "a chain of" in sch.explain()
        assert "refused:" not in sch.explain()
    check_paged(lt.build(sch, target), arrays, sequences)


def test_a_cache_of_any_size_stays_on_wgmma():
    batch, pages, columns = te.var("batch"), te.var("pages"), te.var("columns")
    inputs = [ops.placeholder((batch, 4, 64), "float16", "q")]
    inputs += [ops.placeholder((pages, 16, 2, 64), "float16", name) for name in "kv"]
    inputs += [ops.placeholder(shape, "int64") for shape in ((batch, columns), (batch,))]
    sch = lt.auto_schedule(ops.function(inputs, ops.paged_attention(*inputs)), HOPPER)
    assert "chosen:  wgmma" in sch.explain()


@pytest.mark.parametrize(("target", "copy"), [(HOPPER, "cp.async.bulk"), (AMPERE, "cp.async.cg")])
def test_pages_go_straight_to_shared_memory_up_to_the_length(target, copy):
    module = decoding(target)
    assert copy in module.get_source()
    assert re.search(r"_end = [^;]*ends\[", module.get_source())
    assert module.get_source().count("__global__") == 2
    assert re.search(r"bound\w* = ends\[", module.get_source())  # once, and not for each score


def ragged(rows, keys, spare=3):
    q, (k, v) = normal(0, sum(rows) + spare, 2, 64), normal(1, 2, sum(keys) + spare, 1, 64)
    for x in (q, k, v):
        x[-spare:] = np.nan
    return [q, k, v, *(np.cumsum([0, *x]).astype("int32") for x in (rows, keys))]


def check_ragged(module, arrays, causal):
    q, k, v, rows, keys = arrays
    module(*arrays, out := np.full_like(q, np.nan))
    wanted = np.zeros(q.shape)
    for b in range(len(rows) - 1):
        own, seen = slice(*rows[b : b + 2]), slice(*keys[b : b + 2])
        wanted[own] = expected(q[own], k[seen], v[seen], causal)
    np.testing.assert_allclose(out.astype("float64"), wanted, atol=2e-2)


@pytest.mark.parametrize("target", [HOPPER, *TARGETS[2:]])
def test_sequences_of_a_ragged_batch_keep_apart(target):
    arrays = ragged([5, 0, 2, 131, 4], [3, 7, 0, 140, 4])
    arrays[2][3:10] = np.nan  # of a sequence with no query
    module = lt.compile(function(ops.ragged_attention, arrays, causal=True), target)
    check_ragged(module, arrays, causal=True)
    for wrong in ([0, 5, 4, 7, 138, 142], [1, 5, 5, 7, 138, 142], [0, 5, 5, 7, 138, 2**31 - 1]):
        for place in (3, 4) if target != "cuda" else ():
            with pytest.raises(lt.LooptirError, match=f"x{place} must run from 0"):
                bad = [*arrays[:place], np.int32(wrong), *arrays[place + 1 :]]
                module(*bad, np.empty_like(arrays[0]))


def test_one_module_serves_batches_of_any_size():
    tokens, keys, count = te.var("tokens"), te.var("keys"), te.var("count")
    inputs = [ops.placeholder((tokens, 2, 64), "bfloat16", "q")]
    inputs += [ops.placeholder((keys, 1, 64), "bfloat16", name) for name in "kv"]
    inputs += [ops.placeholder((count,), "int32", name) for name in ("rows", "columns")]
    module = lt.compile(ops.function(inputs, ops.ragged_attention(*inputs)), HOPPER)
    assert "wgmma" in module.get_source()
    for lengths in ([], [3, 130]):
        check_ragged(module, ragged(lengths, lengths), causal=False)


@pytest.mark.parametrize(
    ("place", "shape", "dtype", "message"),
    [
        (0, (2, 3, 64), bfloat16, "must divide"),
        (0, (2, 4, 64), "float16", "one float dtype"),
        (0, (2, 64), bfloat16, "q must be"),
        (2, (1, 16, 2, 64), bfloat16, "must have the shape"),
        (3, (2, 10), "float32", "must hold integers"),
        (4, (3,), "int32", "must have the shape"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(place, shape, dtype, message):
    arrays, _ = paged([1, 2])
    arrays[place] = np.zeros(shape, dtype)
    with pytest.raises(lt.LooptirError, match=message):
        function(ops.paged_attention, arrays)
