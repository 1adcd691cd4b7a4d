"""narrow."""

import numpy as np
import pytest

import looptir as lt
from looptir import ops, te
from looptir.ir.analysis.access import Site, accesses, by_buffer
from looptir.ir.analysis.coverage import is_overwritten
from looptir.ir.arith import simplify_condition
from looptir.ir.expr import TRUE
from looptir.ir.make import less
from looptir.ir.scalar import evaluate
from looptir.ir.visit import variables
from looptir.schedule import Schedule
from looptir.schedule.analysis.locate import find_loop
from tests.support.backends import build
from tests.support.schedules import (
    assert_computes,
    assert_multiplies,
    assert_refused,
    assert_replays,
    assert_well_formed,
    matmul,
    numbers,
    program,
    run,
    symbolic_matmul,
)

MASKS = {
    "causal": lambda i, j: j <= i,
    "offset": lambda i, j: j <= i + 5,
    "window": lambda i, j: (j <= i) & (i - j < 7),
    "band": lambda i, j: abs(i - j) < 6,
    "prefix": lambda i, j: (j <= i) | (j < 9),
    "diagonal": lambda i, j: i // 10 == j // 10,
    "future": lambda i, j: j >= i - 3,
}


def attention(rows, keys, mask, spelling="select", size=2):
    q = te.placeholder((rows, size), name="Q")
    k, v = (te.placeholder((keys, size), name=name) for name in "KV")
    d = te.reduce_axis((0, size), "d")
    s = te.compute((rows, keys), lambda i, j: te.sum(q[i, d] * k[j, d], axis=d), "S")
    spellings = {
        "select": lambda i, j: te.if_then_else(mask(i, j), s[i, j] * 0.5, -np.inf),
        "negated": lambda i, j: te.if_then_else(~mask(i, j), -np.inf, s[i, j]) * 0.5,
        "added": lambda i, j: s[i, j] * 0.5 + te.if_then_else(mask(i, j), 0.0, -np.inf),
    }
    masked = te.compute((rows, keys), spellings[spelling], "masked")
    return ops.function([q, k, v], ops.matmul(ops.softmax(masked), v))


def fused(func, height, width, decompose=True):
    """The schedule, its loop over tiles of rows, and that over tiles of keys."""
    sch = Schedule(func)
    row, key = sch.get_loops("softmax_max")
    (tile, row), (step, key) = sch.split(row, [None, height]), sch.split(key, [None, width])
    sch.reorder(tile, step, row, key)
    finals = [sch.rolling_update(name, step) for name in ("softmax_sum", "matmul")]
    for name in ("masked", "S"):
        sch.compute_at(name, step)
    for block in finals:
        sch.reverse_compute_at(block, tile)
    for name in ("softmax_max", "softmax_sum", "matmul") if decompose else ():
        sch.decompose_reduction(name, step)
    return sch, tile, step


def assert_attends(function, rows, keys, mask):
    q, k, v = (numbers(n, 2) / 4 for n in (rows, keys, keys))
    v = v[::-1].copy()
    weights = np.exp(q @ k.T * 0.5) * mask(*np.ogrid[:rows, :keys])
    out = np.full((rows, 2), 7, "float32")
    function(q, k, v, out)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(out, weights @ v / weights.sum(1, keepdims=True), atol=1e-5)


def interpreted(sch):
    return lambda *args: lt.interpret(sch.func, *args)


def counts(sch, loop, outer):
    """The extent of `loop` in each iteration of `outer`."""
    outer = sch.get(outer)
    return [evaluate(sch.get(loop).extent, {outer.var: n}) for n in range(int(outer.extent))]


def tiles_with_terms(mask, rows, keys, height, width):
    """For each tile of rows, from its first tile of keys with a term to its last."""
    kept = mask(*np.ogrid[: -(-rows // height) * height, : -(-keys // width) * width])
    tiles = kept.reshape(-1, height, kept.shape[1] // width, width).any(axis=(1, 3))
    return [int(np.ptp(np.flatnonzero(row))) + 1 if row.any() else 0 for row in tiles]


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize(
    ("shape", "spelling"),
    [((24, 24, 4, 4), "select"), ((29, 19, 6, 4), "negated"), ((15, 27, 8, 5), "added")],
)
def test_attention_visits_only_the_tiles_with_terms(name, shape, spelling):
    rows, keys, height, width = shape
    sch, tile, step = fused(attention(rows, keys, MASKS[name], spelling), height, width)
    sch.narrow(step)
    assert counts(sch, step, tile) == tiles_with_terms(MASKS[name], *shape)
    assert_attends(interpreted(sch), rows, keys, MASKS[name])
    assert_well_formed(sch.func)


@pytest.mark.parametrize("name", ["causal", "window", "diagonal"])
@pytest.mark.parametrize("tile_shape", [(128, 128), (192, 128), (128, 80)])
def test_the_extent_is_provably_positive(name, tile_shape):
    mask = MASKS[name] if name != "diagonal" else lambda i, j: i // 256 == j // 256
    sch, tile, step = fused(attention(7680, 7680, mask), *tile_shape)
    sch.narrow(step)
    assert counts(sch, step, tile) == tiles_with_terms(mask, 7680, 7680, *tile_shape)
    site = find_loop(sch.func, sch.get(step).var).site
    assert name != "causal" or site.ranges.proves(site.normalize(sch.get(step).extent) - 1)
    # The repair skips the first tile of keys, and so needs no test after the first iteration.
    later = site.inside(sch.get(step)).given(less(0, sch.get(step).var))
    repair = sch.get(sch.get_block("matmul_repair")).block
    assert repair.predicate != TRUE == simplify_condition(repair.predicate, later.ranges)


@pytest.mark.parametrize("name", ["causal", "window"])
def test_symbolic_lengths(name):
    rows, keys = te.var("rows"), te.var("keys")
    sch, _, step = fused(attention(rows, keys, lambda i, j: MASKS[name](i + keys - rows, j)), 4, 3)
    sch.narrow(step)
    assert_replays(sch)
    module = lt.build(sch, "c")
    for m, n in [(13, 13), (5, 23), (22, 6), (1, 1)]:
        assert_attends(module, m, n, lambda i, j, shift=n - m: MASKS[name](i + shift, j))


def test_threads_share_the_bounds(target):
    sch, tile, step = fused(attention(29, 19, MASKS["window"]), 4, 3)
    block, thread = sch.split(tile, [None, 2])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.narrow(step)
    assert variables(sch.get(step).extent) == {sch.get(block).var}
    assert_attends(build(sch, target), 29, 19, MASKS["window"])


def test_a_balanced_persistent_kernel(target):
    sch, tile, step = fused(attention(27, 27, MASKS["causal"]), 4, 4)
    sch.zigzag(tile)
    wave, sm, _ = sch.split(tile, [None, 3, 2])
    sch.reorder(sm, wave)
    sch.bind(sm, "blockIdx.x")
    sch.narrow(step)
    sch.narrow(wave)
    assert counts(sch, wave, sm) == [2, 1, 1]
    assert_attends(build(sch, target), 27, 27, MASKS["causal"])


def test_the_rows_of_an_init_do_not_come_to_depend_on_its_reduce_loop():
    body = """
        for k, i in T.grid(4, 4):
            with T.block("Y"):
                vk, vi = T.axis.remap("RS", [k, i])
                with T.init():
                    Y[vi] = 0
                Y[vi] += T.if_then_else(vk <= vi, X[vi, vk], 0)
        """
    sch = Schedule(program("X: 4, 4; Y: 4", body))
    k, i = sch.get_loops("Y")
    assert_refused(sch, "instead: decompose_reduction", "narrow", i)
    sch.decompose_reduction("Y", k)
    sch.narrow(i)
    assert counts(sch, i, k) == [4, 3, 2, 1]
    assert_computes(sch, [numbers(4, 4)], np.tril(numbers(4, 4)).sum(axis=1))


def test_blockize_under_a_narrowed_loop():
    sch, _, step = fused(attention(12, 12, MASKS["window"]), 4, 3)
    sch.narrow(step)
    sch.blockize(sch.get_loops("softmax_max_previous")[-1])
    sch.blockize(["S", "masked"])
    assert_well_formed(sch.func)
    assert_attends(interpreted(sch), 12, 12, MASKS["window"])


def test_lazy_rescaling():
    sch = Schedule(attention(24, 24, MASKS["window"]))
    row, key = sch.get_loops("softmax_max")
    (tile, row), (step, key) = sch.split(row, [None, 4]), sch.split(key, [None, 4])
    sch.reorder(tile, step, row, key)
    sch.decompose_reduction("softmax_max", step)
    for name in ("softmax_sum", "matmul"):
        sch.rolling_update(name, step, headroom=4)
    for name in ("masked", "S"):
        sch.compute_at(name, step)
    sch.narrow(step)
    assert counts(sch, step, tile) == tiles_with_terms(MASKS["window"], 24, 24, 4, 4)
    assert_attends(interpreted(sch), 24, 24, MASKS["window"])


def test_the_backward_pass_loops_over_the_queries_that_see_a_key():
    names = ("q", "k", "v", "out", "lse", "grad")
    shapes = [(1, 1, 14) if name == "lse" else (1, 1, 14, 2) for name in names]
    inputs = [
        te.placeholder(shape, "float16" if name != "lse" else "float32", name)
        for name, shape in zip(names, shapes, strict=True)
    ]
    _, dk, _ = ops.attention_backward(*inputs, causal=True, window=5)
    sch = Schedule(ops.function(inputs, dk))
    arrays = [numbers(*s, dtype=x.dtype) / 8 for s, x in zip(shapes, inputs, strict=True)]
    expected = run(sch.func, *arrays, shape=shapes[1])
    *_, key, size, query = sch.get_loops("attention_dk_sum")
    (tile, key), (step, query) = sch.split(key, [None, 4]), sch.split(query, [None, 3])
    sch.reorder(tile, step, key, size, query)
    for name in ("ds", "dp", "p", "qk"):
        sch.compute_at(f"attention_{name}", step)
    sch.decompose_reduction("attention_dk_sum", step)
    sch.narrow(step)
    assert counts(sch, step, tile) == [3, 4, 3, 1]
    np.testing.assert_array_equal(run(sch.func, *arrays, shape=shapes[1]), expected)


def test_an_init_keeps_the_first_iteration():
    sch, tile, step = fused(attention(12, 12, MASKS["future"]), 4, 4, decompose=False)
    assert_refused(sch, "instead: decompose_reduction", "narrow", step)

    def mask(i, j):
        return j <= i - 5

    sch, tile, step = fused(attention(12, 12, mask), 4, 4, decompose=False)
    sch.narrow(step)
    assert counts(sch, step, tile) == [1, 1, 2]
    assert_attends(interpreted(sch), 12, 12, mask)


@pytest.mark.parametrize("size", [(7, 5, 2), (4096, 4096, 2), None])
def test_a_persistent_loop_loses_its_guard(size):
    sch = Schedule(matmul(*size) if size else symbolic_matmul())
    i, j, _ = sch.get_loops("C")
    wave, sm = sch.split(sch.fuse(i, j), [None, 6])
    sch.reorder(sm, wave)
    sch.bind(sm, "blockIdx.x")
    sch.narrow(wave)
    found = by_buffer(accesses(sch.func.body, Site.of(sch.func)))
    assert is_overwritten(sch.func, found[sch.func.params[2]])
    if size:
        assert f"< {size[0] * size[1]}" not in lt.build(sch, "cuda-sim").get_source()
    if size != (4096, 4096, 2):
        assert_multiplies(sch, 7, 5, 2)


ONLINE = """
    S, P = T.alloc_buffer((4,)), T.alloc_buffer((4,))
    top, new, shift, old = (T.alloc_buffer((1,)), T.alloc_buffer((1,)), T.alloc_buffer((1,)),
                            T.alloc_buffer((1,)))
    part = T.alloc_buffer((1,))
    for i in range(12):
        top[0] = T.float32("-inf")
        shift[0] = X[i, 0]
        Y[i] = 0
        for t in range(3):
            for j in range(4):
                S[j] = X[i, t * 4 + j]
            for j in range(4):
                S[j] = T.if_then_else(t * 4 + j > i, T.float32("-inf"), S[j])
            new[0] = top[0]
            for j in range(4):
                new[0] = T.max(new[0], S[j])
            old[0] = shift[0]
            {}
            top[0] = new[0]
            alpha = T.exp(old[0] - shift[0])
            part[0] = 0
            for j in range(4):
                P[j] = T.exp(S[j] - shift[0])
                part[0] = part[0] + P[j]
            Y[i] = Y[i] * alpha + part[0]
        Y[i] = T.log(Y[i]) + shift[0]
    """


def only_block_loop(body, signature):
    """A schedule of a hand-written nest, and its loops `i` and `t`."""
    head, _, rest = body.partition("for t in range(3):\n")
    margin = head[head.rindex("\n") + 1 :] + "    "
    marker = f'{margin}with T.block("here"):\n{margin}    T.evaluate(0)\n'
    sch = Schedule(program(signature, f"{head}for t in range(3):\n{marker}{rest}"))
    return sch, *sch.get_loops("here")


@pytest.mark.parametrize(
    "update",
    [
        "shift[0] = T.if_then_else(top[0] < new[0], new[0], shift[0])",
        "shift[0] = T.Select(top[0] < new[0] and new[0] - shift[0] > 3, new[0], shift[0])",
        "if new[0] > top[0]: shift[0] = new[0]",
    ],
)
def test_a_hand_written_online_softmax(update):
    sch, i, t = only_block_loop(ONLINE.format(update), "X: 12, 12; Y: 12")
    sch.narrow(t)
    assert counts(sch, t, i) == [1] * 4 + [2] * 4 + [3] * 4
    x = numbers(12, 12)
    expected = np.log(np.tril(np.exp(x.astype("float64"))).sum(axis=1))
    np.testing.assert_allclose(run(sch.func, x, shape=(12,)), expected, atol=1e-5)


def masked_sum(*lines):
    body = "".join(f"            {line}\n" for line in lines)
    head = """
    W = T.alloc_buffer((2,))
    for i in range(3):
        Y[i] = 1
        for t in range(3):
"""
    return only_block_loop(head + body, "X: 3, 3; ends: 3; Y: 3")


TERM = "T.if_then_else(t <= i, X[i, t], 0)"


@pytest.mark.parametrize(
    "lines",
    [
        ["Y[i] = Y[i] + T.if_then_else(t <= i, X[i, t], 1)"],
        [f"Y[i] = T.max(Y[i], {TERM})"],
        [f"Y[i] = Y[i] * 2 + {TERM}"],
        [f"Y[i] = {TERM}"],
        [f"Y[i] = Y[2 - i] + {TERM}"],
        [f"Y[i] = Y[i] + T.if_then_else(T.isnan({TERM} * X[0, 0]), 1, 0)"],
        [f"Y[i] = Y[i] + T.if_then_else({TERM} * X[0, 0] == 0, 0, 1)"],
        ["W[0] = 0", f"W[0] += {TERM} * X[0, 0]", "if T.isnan(W[0]): Y[i] = 0"],
        [f"Y[i] = T.if_then_else(Y[i] != Y[i], 0, Y[i] + {TERM})"],
        [f"W[0] = {TERM}", "for j in range(2):", "    Y[i] += W[0]", "    W[0] = 1"],
        ["for j in range(2):", "    W[0] = 1", f"    W[j] = {TERM}", "Y[i] += W[0]"],
        ["W[0] = 1", f"if X[0, 0] > 0: W[0] = {TERM}", "Y[i] += W[0]"],
        ["for j in range(2): W[j] = X[i, j]", f"Y[i] += W[0] - W[1] + {TERM}"],
        ["if t == 0: W[0] = 0", "Y[i] += W[0]", f"W[0] = {TERM}"],
    ],
)
def test_it_names_the_store_that_still_has_an_effect(lines):
    sch, _, t = masked_sum(*lines)
    assert_refused(sch, "may still change [YW]", "narrow", t)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([f"Y[i] += {TERM} + T.if_then_else(t < 2, X[t, i], 0)"], [2, 2, 3]),
        (["Y[i] += T.cast(t >= i, 'float32') * X[i, t]"], [3, 2, 1]),
        (["Y[i] *= T.if_then_else(t == i, X[i, t], 1)"], [1, 1, 1]),
        (["if t < T.min(i, 1): Y[i] += X[i, t]"], [0, 1, 1]),
        (["for j in range(t - i): Y[i] += X[i, j]"], [2, 1, 0]),
        ([f"Y[i] = T.fma({TERM}, X[0, 0], Y[i])"], [1, 2, 3]),
        (["Y[i] += T.if_then_else(t < ends[i], X[i, t], 0)"], None),
    ],
)
def test_other_identities(lines, expected):
    sch, i, t = masked_sum(*lines)
    inputs = [numbers(3, 3), np.array([2, -(2**31), 2**31 - 1], "int32")]
    before = run(sch.func, *inputs, shape=(3,))
    sch.narrow(t)
    assert counts(sch, t, i) == expected if expected else "ends[i]" in str(sch.get(t).extent)
    assert_computes(sch, inputs, before)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_window_of_any_width(dtype):
    x, width = te.placeholder((8, 8), name="X"), te.var("width", dtype)
    k = te.reduce_axis((0, 8), "k")

    def element(i):
        return te.sum(te.if_then_else((k - i < width) & (i - k < width), x[i, k], 0), axis=k)

    sch = Schedule(te.create_prim_func([x, width, te.compute((8,), element, "Y")]))
    step, _ = sch.split(sch.get_loops("Y")[1], [None, 2])
    sch.decompose_reduction("Y", step)
    sch.narrow(step)
    distance = abs(np.subtract(*np.ogrid[:8, :8]))
    for function in (interpreted(sch), lt.build(sch, "c")):
        for value in (0, 3, np.iinfo(dtype).min, np.iinfo(dtype).max):
            function(numbers(8, 8), value, y := np.empty(8, "float32"))
            np.testing.assert_array_equal(y, (numbers(8, 8) * (distance < value)).sum(axis=1))


def test_lengths_in_memory_bound_a_thread_block(target):
    x, lengths = te.placeholder((4, 3, 10), name="X"), te.placeholder((4,), "int64", "lengths")
    k = te.reduce_axis((0, 10), "k")

    def element(b, i):
        return te.sum(te.if_then_else(k < lengths[b], x[b, i, k], 0), axis=k)

    sch = Schedule(te.create_prim_func([x, lengths, te.compute((4, 3), element, "Y")]))
    batch, row, step = sch.get_loops("Y")
    step, _ = sch.split(step, [None, 4])
    sch.bind(batch, "blockIdx.x")
    sch.bind(row, "threadIdx.x")
    sch.narrow(step)
    ends, y = np.array([0, 5, -3, 2**63 - 1]), np.full((4, 3), np.nan, "float32")
    build(sch, target)(numbers(4, 3, 10), ends, y)
    np.testing.assert_array_equal(
        y, (numbers(4, 3, 10) * (np.arange(10) < ends[:, None, None])).sum(2)
    )


def test_what_it_cannot_cut_is_refused():
    sch = Schedule(matmul(4, 4, 8))
    i, _, k = sch.get_loops("C")
    assert_refused(sch, "no condition on indices", "narrow", sch.split(k, [None, 2])[0])
    sch.parallel(i)
    assert_refused(sch, "narrow a serial loop", "narrow", i)


@pytest.mark.parametrize("name", ["causal", "future", "diagonal"])
def test_a_triangular_gemm_in_a_specialized_pipeline(name, target):
    """The last step, on blocks of two warpgroups. The mask is applied in registers."""
    mask = {
        "causal": lambda i, k: k <= i - 130,  # The first tile of rows has no terms.
        "future": lambda i, k: k >= i,
        "diagonal": lambda i, k: i // 128 == k // 128,
    }[name]
    a, b = te.placeholder((384, 320), "float16", "A"), te.placeholder((64, 320), "float16", "B")
    kept = te.compute(a.shape, lambda i, k: te.if_then_else(mask(i, k), a[i, k], 0), "kept")
    r = te.reduce_axis((0, 320), "k")

    def element(i, j):
        return te.sum(kept[i, r].astype("float32") * b[j, r].astype("float32"), axis=r)

    sch = Schedule(te.create_prim_func([a, b, te.compute((384, 64), element, "C")]))
    out = sch.cache_write("C", 0, "fragment")
    i, j, k = sch.get_loops("C")
    tile, group, i = sch.split(i, [None, 2, 64])
    sch.zigzag(tile)
    wave, sm = sch.split(tile, [None, 2])
    step, inner, k = sch.split(k, [None, 4, 16])
    sch.reorder(sm, wave, group, step, inner, i, j, k)
    sch.bind(sm, "blockIdx.x")
    sch.bind(group, "warpgroup")
    sch.compute_at("kept", step)
    sch.set_scope("kept", 0, "fragment")
    for block, index in (("kept", 0), ("C", 1)):
        copy = sch.cache_read(block, index, "shared")
        sch.compute_at(copy, step)
        sch.set_layout(copy, ("write", 0), lt.layout.swizzle(128))
        sch.tensorize(sch.get_loops(copy)[-2], "tma.load")
    sch.reverse_compute_at(out, group)
    sch.decompose_reduction("C", step)
    sch.tensorize(i, "wgmma")
    for block in ("kept", out):
        sch.distribute(sch.get_loops(block)[-2])
    sch.pipeline(step, 2)
    sch.specialize(step)
    sch.narrow(step)
    sch.narrow(wave)
    assert variables(sch.get(step).extent) == {sch.get(sm).var, sch.get(wave).var}

    x, y = numbers(384, 320, dtype="float16"), numbers(64, 320, dtype="float16")
    c = np.full((384, 64), np.nan, "float32")
    build(sch, target)(x, y, c)
    np.testing.assert_array_equal(c, (x * mask(*np.ogrid[:384, :320])).astype("float32") @ y.T)
