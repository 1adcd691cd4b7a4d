"""One decoding step of a mixture-of-experts layer, from each sequence's last token to its next.

    python tutorials/decoding_step.py

Lengths, pages and experts are all data, so nothing is compiled again as they change, and the host
never waits to learn a size. Without a GPU it runs on the simulator.
"""

import numpy as np

import looptir as lt
from looptir import ops, te
from looptir.script import tir as T

target = lt.Target(None)
BATCH, HEADS, SIZE = 4, 2, 64
WIDTH = HEADS * SIZE
PAGES, PAGE_SIZE, COLUMNS = 8, 16, 4
EXPERTS, CHOSEN, WORDS = 4, 2, 32

rng = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype("float16")


def like(array, name):
    return ops.placeholder(array.shape, array.dtype.name, name)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


# 1. Attention. Each sequence's new key and value go into its last page, and then both heads attend
# over the sequence. What no sequence has written is NaN here, and never reaches a result.
lengths = np.int32([37, 0, 16, 5])
table = np.int32([[5, 2, 7, -1], [1, -1, -1, -1], [3, 0, -1, -1], [6, -1, -1, -1]])
q, new_k, new_v = normal(BATCH, HEADS, SIZE), normal(BATCH, 1, SIZE), normal(BATCH, 1, SIZE)
k_cache, v_cache = np.full((2, PAGES, PAGE_SIZE, 1, SIZE), np.nan, "float16")
past = [normal(2, n, 1, SIZE) for n in lengths]
for b, n in enumerate(lengths):
    slots = table[b, np.arange(n) // PAGE_SIZE], np.arange(n) % PAGE_SIZE
    k_cache[slots], v_cache[slots] = past[b]

arrays = dict(q=q, new_k=new_k, new_v=new_v, k=k_cache, v=v_cache, table=table, lengths=lengths)
Q, NewK, NewV, K, V, Table, Lengths = inputs = [like(x, name) for name, x in arrays.items()]
K, V = (ops.paged_append(cache, new, Table, Lengths) for cache, new in ((K, NewK), (V, NewV)))
attend = lt.compile(ops.function(inputs, ops.paged_attention(Q, K, V, Table, Lengths + 1)), target)
attend(*arrays.values(), attended := np.empty_like(q))

for b in range(BATCH):
    k, v = np.concatenate([past[b][:, :, 0], [new_k[b], new_v[b]]], 1).astype("float32")
    np.testing.assert_allclose(attended[b], softmax(q[b] @ k.T / SIZE**0.5) @ v, atol=5e-3)

# 2. Routing. Each token chooses its best experts. Sorting the choices brings each expert's tokens
# together, and sorting that order again says where each choice went.
x = attended.reshape(BATCH, WIDTH)
router, experts = normal(WIDTH, EXPERTS), normal(EXPERTS, WIDTH, WORDS, scale=0.3)
X, Router, Experts = like(x, "x"), like(router, "router"), like(experts, "experts")
best, choices = ops.topk(ops.matmul(X, Router, out_dtype="float32"), CHOSEN)
gates = ops.softmax(best)
sorted_choices, order = ops.sort(ops.reshape(choices, -1))
_, places = ops.sort(order)
n = te.reduce_axis((0, BATCH * CHOSEN), "n")
ends = te.compute((EXPERTS,), lambda e: te.sum((sorted_choices[n] <= e).astype("int32"), n), "ends")

# 3. The experts. One grouped GEMM serves them all, however many rows each has. A token's logits are
# its experts' results, weighted by the gates.
rows = te.compute((BATCH * CHOSEN, WIDTH), lambda i, d: X[order[i] // CHOSEN, d], "rows")
results = ops.grouped_matmul(rows, Experts, ends, out_dtype="float32")
c = te.reduce_axis((0, CHOSEN), "c")
Logits = te.compute(
    (BATCH, WORDS),
    lambda b, w: te.sum(gates[b, c] * results[places[b * CHOSEN + c], w], c),
    "logits",
)

# 4. Sampling. The greatest of the logits plus Gumbel noise is a draw from their softmax. Philox
# makes the noise from a seed and a position, so no schedule or target changes it.
seed = te.var("seed", "int64")
Uniform = te.compute(Logits.shape, lambda b, w: T.random_uniform(seed, b * WORDS + w), "uniform")
Tokens = ops.argmax(ops.subtract(Logits, ops.log(-ops.log(Uniform))), axis=1)

step = lt.compile(ops.function([X, Router, Experts, seed], [Logits, Uniform, Tokens]), target)
logits, uniform = np.empty((2, BATCH, WORDS), "float32")
step(x, router, experts, 2024, logits, uniform, tokens := np.empty(BATCH, "int64"))

x = x.astype("float32")
for b, scores in enumerate(x @ router):
    top = np.argsort(-scores)[:CHOSEN]
    np.testing.assert_allclose(logits[b], softmax(scores[top]) @ (x[b] @ experts[top]), atol=1e-3)
np.testing.assert_array_equal(tokens, np.argmax(logits - np.log(-np.log(uniform)), 1))
print(f"The next tokens are {tokens.tolist()}. The step is right on {target.kind}.")
