"""From the formula of causal attention to a fast kernel for an H100, one idea at a time.

    python tutorials/attention.py

Every step schedules the same formula, checks the result and times it. Without a Hopper GPU the
steps run on the simulator at a small size. docs/guides/attention.md explains them.
"""

import math
from functools import partial

import numpy as np

import looptir as lt
from looptir import te

target = lt.Target(None)
if target.arch != "sm_90a" or target.kind != "cuda":
    target = lt.Target("cuda-sim -sm_count=2")
HEADS, LENGTH, SIZE, KEYS = (64, 4096, 128, 128) if target.kind == "cuda" else (3, 256, 64, 64)


def formula():
    """softmax(Q Kᵀ / √size) V. Run as it stands, it stores four values for each pair of tokens."""
    Q, K, V = (te.placeholder((HEADS, LENGTH, SIZE), "float16", name) for name in "QKV")
    rows, pairs = (HEADS, LENGTH), (HEADS, LENGTH, LENGTH)
    d, j = te.reduce_axis((0, SIZE), "d"), te.reduce_axis((0, LENGTH), "j")

    def dot(a, b, axis):
        return te.sum(a.astype("float32") * b.astype("float32"), axis)

    def logit(h, i, j):
        return te.if_then_else(j <= i, S[h, i, j] * (1 / math.sqrt(SIZE)), -math.inf)

    S = te.compute(pairs, lambda h, i, j: dot(Q[h, i, d], K[h, j, d], d), "scores")
    X = te.compute(pairs, logit, "logits")
    M = te.compute(rows, lambda h, i: te.max(X[h, i, j], j), "max")
    E = te.compute(pairs, lambda h, i, j: te.exp(X[h, i, j] - M[h, i]), "exp")
    L = te.compute(rows, lambda h, i: te.sum(E[h, i, j], j), "sum")
    P = te.compute(pairs, lambda h, i, j: E[h, i, j].astype("float16"), "weights")
    R = te.compute(Q.shape, lambda h, i, d: dot(P[h, i, j], V[h, j, d], j), "values")
    Y = te.compute(Q.shape, lambda h, i, d: (R[h, i, d] / L[h, i]).astype("float16"), "out")
    return te.create_prim_func([Q, K, V, Y])


def fuse(sch, groups, rows, keys, scope, headroom=1):
    """The online softmax. Each of `groups` takes its rows through all keys, a few at a time.

    The two sums move into the maximum's loop, and `rolling_update` derives how to repair them
    whenever the maximum grows.
    """
    head, i, j = sch.get_loops("max")
    tile, group, i = sch.split(i, [None, groups, rows])
    step, j = sch.split(j, [None, keys])
    sch.reorder(step, i)
    sch.decompose_reduction("max", step)
    total, result = (sch.rolling_update(name, step, headroom) for name in ("sum", "values"))
    sch.compute_at("logits", step)
    sch.compute_at("scores", step)
    sch.reverse_compute_at(total, group)
    sch.compute_inline(result)
    sch.reverse_compute_at("out", group)
    for block in sch.get_child_blocks(group)[:-1]:
        sch.set_scope(block, 0, scope)
    return head, tile, group, step


def on_cuda_cores(sch):
    """One thread for each row. No score is stored any more, but each multiply waits for memory."""
    head, tile, thread, _ = fuse(sch, groups=128, rows=1, keys=8, scope="local")
    sch.bind(sch.fuse(head, tile), "blockIdx.x")
    sch.bind(thread, "threadIdx.x")


def load_by_tma(sch, reader, buffer, loop):
    copy = sch.cache_read(reader, buffer, "shared")
    sch.compute_at(copy, loop, index=0)
    sch.set_layout(copy, ("write", 0), lt.layout.swizzle(128))
    sch.tensorize(sch.get_loops(copy)[-2], "tma.load")


def store_by_tma(sch, out):
    rows, cols = sch.get_loops(out)[-2:]
    panel, cols = sch.split(cols, [None, 64])
    sch.reorder(panel, rows, cols)
    store = sch.cache_write(out, 0, "shared")
    sch.reverse_compute_at(store, panel)
    sch.set_layout(out, ("write", 0), lt.layout.swizzle(128))
    sch.distribute(rows)
    sch.tensorize(sch.get_loops(store)[-2], "tma.store")
    sch.pipeline(panel, stages=2)


def with_wgmma(sch, level):
    """Two warpgroups of 64 rows. All between the two GEMMs stays in their registers."""
    scores, values = sch.get_block("scores"), sch.get_block("values")
    # The sums follow the maximum only once a weight would pass 256, so most repairs are skipped.
    headroom = 256 if level >= LAZY else 1
    head, tile, wg, step = fuse(sch, 2, 64, KEYS, "fragment", headroom)
    sch.bind(wg, "warpgroup")
    reader = scores
    if level >= Q_IN_REGISTERS:  # The first GEMM then reads only K from shared memory.
        reader = sch.cache_read(scores, "Q", "fragment")
        sch.compute_at(reader, wg)
    load_by_tma(sch, reader, "Q", tile)
    load_by_tma(sch, values, "V", step)
    load_by_tma(sch, scores, "K", step)
    sch.decompose_reduction(scores, sch.get_loops(scores)[-3])
    for gemm in (scores, values):
        i, j, k = sch.get_loops(gemm)[-3:]
        ko, k = sch.split(k, [None, 16])
        sch.reorder(ko, i, j, k)
        sch.tensorize(i, "wgmma")
    store_by_tma(sch, sch.get_block("out"))

    if level >= SKIPPING:  # Lower tiles take more steps, so a long one goes with a short one.
        sch.zigzag(tile)
    blocks = sch.fuse(head, tile)
    if level >= PRODUCER:  # One thread block for each SM, and a warpgroup that loads ahead.
        wave, blocks, pair = sch.split(blocks, [None, target.sm_count, 2])
        sch.reorder(blocks, wave)
        for loop, stages in ((step, 2), (pair, 1)):
            sch.pipeline(loop, stages)
            sch.specialize(loop)
    sch.bind(blocks, "blockIdx.x")
    if level >= PRODUCER and HEADS * LENGTH // 256 % target.sm_count:
        sch.narrow(wave)  # A thread block with no tile in the last wave ends early.
    if level >= SKIPPING:  # Above the diagonal, a step changes nothing.
        sch.narrow(step)
    if level >= FAST_MATH:  # A weight costs one fma and one ex2.
        sch.annotate(wg, "fast_math", 1)
    if level >= ROTATION:  # The second GEMM runs under the next step's softmax.
        sch.rotate(values, after=scores)
    if level >= PING_PONG:  # One warpgroup's softmax runs under the other's GEMMs.
        sch.ping_pong(step)


WGMMA, PRODUCER, SKIPPING, FAST_MATH, ROTATION, PING_PONG, LAZY, Q_IN_REGISTERS = range(8)
STEPS = {
    "online softmax": on_cuda_cores,
    "TMA and wgmma": partial(with_wgmma, level=WGMMA),
    "+ a producer, persistence": partial(with_wgmma, level=PRODUCER),
    "+ skipping masked tiles": partial(with_wgmma, level=SKIPPING),
    "+ fast math": partial(with_wgmma, level=FAST_MATH),
    "+ rotation": partial(with_wgmma, level=ROTATION),
    "+ ping-pong": partial(with_wgmma, level=PING_PONG),
    "+ lazy rescaling": partial(with_wgmma, level=LAZY),
    "+ Q in registers": partial(with_wgmma, level=Q_IN_REGISTERS),
}


def in_numpy(q, k, v):
    logits = np.where(np.tri(LENGTH, dtype=bool), q @ k.T / math.sqrt(SIZE), -np.inf)
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights @ v / weights.sum(axis=1, keepdims=True)


inputs = np.random.default_rng(0).standard_normal((3, HEADS, LENGTH, SIZE), "float32")
inputs, checked = inputs.astype("float16"), [0, HEADS // 2, HEADS - 1]
expected = np.stack([in_numpy(*inputs[:, head].astype("float32")) for head in checked])
for name, step in STEPS.items():
    sch = lt.Schedule(formula())
    step(sch)
    mod = lt.build(sch, target)
    out = np.full((HEADS, LENGTH, SIZE), np.nan, "float16")
    mod(*inputs, out)
    error = np.linalg.norm(out[checked] - expected) / np.linalg.norm(expected)
    assert error < 1e-3 and np.isfinite(out).all(), f"{name}: relative error {error:.1e}"
    speed = "simulated, so not timed"
    if target.kind == "cuda":
        seconds = mod.time_evaluator(number=1, repeat=3, min_repeat_ms=8)(*inputs, out).median
        flop = 2 * HEADS * LENGTH**2 * SIZE  # of the two GEMMs, below the diagonal
        speed = f"{seconds * 1e6:8.0f} µs {flop / seconds / 1e12:5.0f} TFLOP/s"
    print(f"{name:27} relative error {error:.1e}  {speed}")

print(f"\nThe last schedule:\n{sch.trace}\n{mod.report()}")
print("Every step matches NumPy.")
