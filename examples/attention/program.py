"""Attention twice: as the textbook has it, and as a FlashAttention author would write it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import looptir as lt
from looptir.script import tir as T

ROWS = 64  # of one tile of the online softmax, and of one wgmma


@dataclass(frozen=True)
class Problem:
    """Q, K, V and the result are each `heads` × `length` × `size`."""

    heads: int
    length: int
    size: int
    causal: bool = False
    dtype: str = "bfloat16"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.heads, self.length, self.size

    @property
    def flops(self) -> int:
        return 4 * self.heads * self.length**2 * self.size // (2 if self.causal else 1)

    def logit(self, score, row, column):
        scaled = score * (1 / math.sqrt(self.size))
        return T.if_then_else(column <= row, scaled, -math.inf) if self.causal else scaled

    def __str__(self) -> str:
        return f"{self.heads}×{self.length}×{self.size}" + ", causal" * self.causal


def textbook(p: Problem) -> lt.PrimFunc:
    """softmax(Q Kᵀ / √size) V, one whole nest after another."""
    H, N, D = p.shape

    @T.prim_func
    def attention(
        Q: T.Buffer(p.shape, p.dtype),
        K: T.Buffer(p.shape, p.dtype),
        V: T.Buffer(p.shape, p.dtype),
        Y: T.Buffer(p.shape, p.dtype),
    ):
        S = T.alloc_buffer((H, N, N), "float32")
        X = T.alloc_buffer((H, N, N), "float32")
        M = T.alloc_buffer((H, N), "float32")
        E = T.alloc_buffer((H, N, N), "float32")
        L = T.alloc_buffer((H, N), "float32")
        P = T.alloc_buffer((H, N, N), p.dtype)
        R = T.alloc_buffer((H, N, D), "float32")
        for h, i, j, d in T.grid(H, N, N, D):
            with T.block("scores"):
                vh, vi, vj, vd = T.axis.remap("SSSR", [h, i, j, d])
                with T.init():
                    S[vh, vi, vj] = 0
                S[vh, vi, vj] += Q[vh, vi, vd].astype("float32") * K[vh, vj, vd].astype("float32")
        for h, i, j in T.grid(H, N, N):
            with T.block("logits"):
                vh, vi, vj = T.axis.remap("SSS", [h, i, j])
                X[vh, vi, vj] = p.logit(S[vh, vi, vj], vi, vj)
        for h, i, j in T.grid(H, N, N):
            with T.block("max"):
                vh, vi, vj = T.axis.remap("SSR", [h, i, j])
                with T.init():
                    M[vh, vi] = -math.inf
                M[vh, vi] = T.max(M[vh, vi], X[vh, vi, vj])
        for h, i, j in T.grid(H, N, N):
            with T.block("exp"):
                vh, vi, vj = T.axis.remap("SSS", [h, i, j])
                E[vh, vi, vj] = T.exp(X[vh, vi, vj] - M[vh, vi])
        for h, i, j in T.grid(H, N, N):
            with T.block("sum"):
                vh, vi, vj = T.axis.remap("SSR", [h, i, j])
                with T.init():
                    L[vh, vi] = 0
                L[vh, vi] += E[vh, vi, vj]
        for h, i, j in T.grid(H, N, N):
            with T.block("weights"):
                vh, vi, vj = T.axis.remap("SSS", [h, i, j])
                P[vh, vi, vj] = E[vh, vi, vj]
        for h, i, d, j in T.grid(H, N, D, N):
            with T.block("values"):
                vh, vi, vd, vj = T.axis.remap("SSSR", [h, i, d, j])
                with T.init():
                    R[vh, vi, vd] = 0
                R[vh, vi, vd] += P[vh, vi, vj].astype("float32") * V[vh, vj, vd].astype("float32")
        for h, i, d in T.grid(H, N, D):
            with T.block("out"):
                vh, vi, vd = T.axis.remap("SSS", [h, i, d])
                Y[vh, vi, vd] = R[vh, vi, vd] / L[vh, vi]

    return attention


def online(p: Problem, keys: int = 128, threshold: float = 0.0) -> lt.PrimFunc:
    """Each tile of rows takes `keys` keys at a time, with a running maximum `m` and a `total`.

    With a `threshold`, `m` stays as it is until the maximum has grown by more than that.
    """
    H, N, D = p.shape

    @T.prim_func
    def attention(
        Q: T.Buffer(p.shape, p.dtype),
        K: T.Buffer(p.shape, p.dtype),
        V: T.Buffer(p.shape, p.dtype),
        Y: T.Buffer(p.shape, p.dtype),
    ):
        s = T.alloc_buffer((ROWS, keys), "float32", scope="fragment")
        x = T.alloc_buffer((ROWS, keys), "float32", scope="fragment")
        e = T.alloc_buffer((ROWS, keys), "float32", scope="fragment")
        weights = T.alloc_buffer((ROWS, keys), p.dtype, scope="fragment")
        acc = T.alloc_buffer((ROWS, D), "float32", scope="fragment")
        row_max = T.alloc_buffer((ROWS,), "float32", scope="fragment")
        row_sum = T.alloc_buffer((ROWS,), "float32", scope="fragment")
        alpha = T.alloc_buffer((ROWS,), "float32", scope="fragment")
        m = T.alloc_buffer((ROWS,), "float32", scope="fragment")
        total = T.alloc_buffer((ROWS,), "float32", scope="fragment")
        for h, tile in T.grid(H, N // ROWS):
            for i in range(ROWS):
                with T.block("start"):
                    vi = T.axis.spatial(ROWS, i)
                    m[vi] = -math.inf
                    total[vi] = 0
            for i, d in T.grid(ROWS, D):
                with T.block("values_init"):
                    vi, vd = T.axis.remap("SS", [i, d])
                    acc[vi, vd] = 0
            for step in range(N // keys):
                for i, j, d in T.grid(ROWS, keys, D):
                    with T.block("scores"):
                        vi, vj, vd = T.axis.remap("SSR", [i, j, d])
                        with T.init():
                            s[vi, vj] = 0
                        q, k = T.meta_var((Q[h, tile * ROWS + vi, vd], K[h, step * keys + vj, vd]))
                        s[vi, vj] += q.astype("float32") * k.astype("float32")
                for i, j in T.grid(ROWS, keys):
                    with T.block("logits"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        x[vi, vj] = p.logit(s[vi, vj], tile * ROWS + vi, step * keys + vj)
                for i, j in T.grid(ROWS, keys):
                    with T.block("max"):
                        vi, vj = T.axis.remap("SR", [i, j])
                        with T.init():
                            row_max[vi] = -math.inf
                        row_max[vi] = T.max(row_max[vi], x[vi, vj])
                for i in range(ROWS):
                    with T.block("new_max"):
                        vi = T.axis.spatial(ROWS, i)
                        m_new = row_max[vi] if row_max[vi] > m[vi] + threshold else m[vi]
                        alpha[vi] = 1.0 if m_new == m[vi] else T.exp(m[vi] - m_new)
                        m[vi] = m_new
                for i, j in T.grid(ROWS, keys):
                    with T.block("exp"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        e[vi, vj] = T.exp(x[vi, vj] - m[vi])
                for i, j in T.grid(ROWS, keys):
                    with T.block("sum"):
                        vi, vj = T.axis.remap("SR", [i, j])
                        with T.init():
                            row_sum[vi] = 0
                        row_sum[vi] += e[vi, vj]
                for i in range(ROWS):
                    with T.block("new_sum"):
                        vi = T.axis.spatial(ROWS, i)
                        total[vi] = total[vi] * alpha[vi] + row_sum[vi]
                for i, j in T.grid(ROWS, keys):
                    with T.block("weights"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        weights[vi, vj] = e[vi, vj]
                for i, d in T.grid(ROWS, D):
                    with T.block("rescale"):
                        vi, vd = T.axis.remap("SS", [i, d])
                        acc[vi, vd] *= alpha[vi]
                for i, d, j in T.grid(ROWS, D, keys):
                    with T.block("values"):
                        vi, vd, vj = T.axis.remap("SSR", [i, d, j])
                        v = T.meta_var(V[h, step * keys + vj, vd])
                        acc[vi, vd] += weights[vi, vj].astype("float32") * v.astype("float32")
            for i, d in T.grid(ROWS, D):
                with T.block("out"):
                    vi, vd = T.axis.remap("SS", [i, d])
                    Y[h, tile * ROWS + vi, vd] = acc[vi, vd] / total[vi]

    return attention
