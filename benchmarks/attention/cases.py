"""The sizes that are timed, and each one's function. Nothing here needs PyTorch."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, replace

import numpy as np

import looptir as lt
from looptir import ops, te

DTYPE = "bfloat16"
TOKENS, WIDTH = 16384, 2048  # of the whole batch, and of all heads together
LENGTHS, SIZES = (1024, 2048, 4096, 8192, 16384), (64, 128, 256)


@dataclass(frozen=True)
class Attention:
    batch: int
    heads: int
    keys: int
    size: int
    causal: bool = False
    group: int = 1  # query heads for each head of keys
    decoding: bool = False  # There is one query, and not one for each key.
    window: int = 0  # how many earlier keys a causal query sees
    cap: float = 0
    alibi: bool = False
    backward: bool = False

    def __str__(self) -> str:
        heads = f"{self.heads}" + f"/{self.heads // self.group}" * (self.group > 1)
        words = {
            "decoding": self.decoding,
            "causal": self.causal,
            f"window {self.window}": self.window,
            "soft cap": self.cap,
            "ALiBi": self.alibi,
            "backward": self.backward,
        }
        sizes = f"{self.batch}×{heads}×{self.keys}×{self.size}"
        return " ".join([sizes, *(word for word, applies in words.items() if applies)])

    @property
    def queries(self) -> int:
        return 1 if self.decoding else self.keys

    @property
    def is_variant(self) -> bool:
        return bool(self.window or self.cap or self.alibi)

    @property
    def flop(self) -> int:
        """Two GEMMs forward and five backward, over the pairs that the mask keeps."""
        pairs = self.queries * self.keys
        if self.causal:
            pairs = int(
                np.arange(1, self.keys + 1).clip(max=self.window + 1 if self.window else None).sum()
            )
        return (10 if self.backward else 4) * self.batch * self.heads * pairs * self.size

    def sees(self, i, j):
        """For a causal case, on the indices of te or of PyTorch."""
        return (j <= i) & (i - j <= self.window) if self.window else j <= i

    def func(self) -> lt.PrimFunc:
        """It takes q, k, v and any slopes. A backward pass then takes out, lse and grad_out."""
        q = ops.placeholder((self.batch, self.heads, self.queries, self.size), DTYPE, "q")
        shared = (self.batch, self.heads // self.group, self.keys, self.size)
        k, v = (ops.placeholder(shared, DTYPE, name) for name in "kv")
        if self.is_variant:
            return self._as_formulas(q, k, v)
        if not self.backward:
            return ops.function([q, k, v], ops.attention(q, k, v, causal=self.causal))
        out, grad = (ops.placeholder(q.shape, DTYPE, name) for name in ("out", "grad_out"))
        inputs = [q, k, v, out, ops.placeholder(q.shape[:3], "float32", "lse"), grad]
        return ops.function(inputs, ops.attention_backward(*inputs, causal=self.causal))

    def _as_formulas(self, q: te.Tensor, k: te.Tensor, v: te.Tensor) -> lt.PrimFunc:
        slopes = te.placeholder((self.heads,), "float32", "slopes")
        rows, pairs = q.shape[:3], (*q.shape[:3], self.keys)
        d, j = te.reduce_axis((0, self.size), "d"), te.reduce_axis((0, self.keys), "j")

        def dot(a, b, axis):
            return te.sum(a.astype("float32") * b.astype("float32"), axis)

        def score(b, h, i, j):
            value = qk[b, h, i, j] * self.size**-0.5
            if self.cap:
                value = self.cap * te.tanh(value * (1 / self.cap))
            if self.alibi:
                value += slopes[h] * (j - i).astype("float32")
            return te.if_then_else(self.sees(i, j), value, -math.inf) if self.causal else value

        def weighted(b, h, i, d):
            return dot(powers[b, h, i, j].astype(DTYPE), v[b, h // self.group, j, d], j)

        qk = te.compute(
            pairs, lambda b, h, i, j: dot(q[b, h, i, d], k[b, h // self.group, j, d], d), "qk"
        )
        scores = te.compute(pairs, score, "scores")
        peak = te.compute(rows, lambda b, h, i: te.max(scores[b, h, i, j], j), "peak")
        powers = te.compute(pairs, lambda *at: te.exp(scores[at] - peak[at[:3]]), "powers")
        total = te.compute(rows, lambda b, h, i: te.sum(powers[b, h, i, j], j), "total")
        sums = te.compute(q.shape, weighted, "sums")
        out = te.compute(q.shape, lambda *at: (sums[at] / total[at[:3]]).astype(DTYPE), "out")
        return te.create_prim_func([q, k, v, *[slopes] * self.alibi, out])


@dataclass(frozen=True)
class Loss:
    """A language model's last GEMM, and each token's cross-entropy."""

    tokens: int
    classes: int
    width: int

    def __str__(self) -> str:
        return f"{self.tokens}×{self.classes}×{self.width} cross-entropy"

    @property
    def flop(self) -> int:
        return 2 * self.tokens * self.classes * self.width

    def func(self) -> lt.PrimFunc:
        x = ops.placeholder((self.tokens, self.width), DTYPE, "x")
        weight = ops.placeholder((self.classes, self.width), DTYPE, "weight")
        labels = ops.placeholder((self.tokens,), "int64", "labels")
        logits = ops.dense(x, weight, out_dtype="float32")
        return ops.function(
            [x, weight, labels], ops.cross_entropy(logits, labels, reduction="none")
        )


Case = Attention | Loss


def _filled(length: int, size: int, **options: object) -> Attention:
    return Attention(TOKENS // length, WIDTH // size, length, size, **options)


def _fresh(seed: int) -> list[Case]:
    """Sizes that no rule was fitted to."""
    rng, cases = random.Random(seed), []
    for _ in range(6):
        size = rng.choice([64, 80, 96, 128, 128, 256])
        length = round(2 ** rng.uniform(8, 13.5))
        group = rng.choice([1, 1, 2, 4])
        heads = group * rng.randint(2, 24 // group)
        batch = max(rng.randint(TOKENS // 2, TOKENS) // length, 1)
        cases.append(Attention(batch, heads, length, size, rng.random() < 0.5, group))
    decoding = Attention(rng.randint(2, 48), 32, rng.randint(1000, 9000), 128, decoding=True)
    return [*cases, replace(decoding, group=rng.choice([4, 8]))]


def suites(seed: int = 0) -> dict[str, list[Case]]:
    return {
        "forward": [_filled(length, size) for size in SIZES for length in LENGTHS],
        "causal": [_filled(length, size, causal=True) for size in SIZES for length in LENGTHS],
        "short": [
            Attention(256, 12, 77, 64, causal=True),
            Attention(128, 12, 197, 64),
            Attention(64, 16, 257, 64),
            Attention(32, 16, 577, 64),
            Attention(32, 32, 333, 128, causal=True),
        ],
        "variants": [
            _filled(8192, 128, causal=True, window=1024),
            _filled(4096, 128, cap=10),
            _filled(4096, 128, causal=True, cap=10),
            _filled(4096, 128, causal=True, alibi=True),
        ],
        "decoding": [
            Attention(batch, 32, keys, 128, group=4, decoding=True)
            for batch, keys in ((32, 4096), (1, 65536))
        ],
        "backward": [
            _filled(length, size, causal=causal, backward=True)
            for causal in (False, True)
            for size in SIZES[:2]
            for length in LENGTHS[::2]
        ],
        "cross_entropy": [Loss(8192, 128256, 4096)],
        "fresh": _fresh(seed),
    }
