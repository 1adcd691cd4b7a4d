"""Reductions over tuples, each with data that brings out its ties and special values."""

import numpy as np

from looptir import te, tir
from looptir.script import tir as T

INF = float("inf")
# When a term (x, k) replaces the best so far (v, i).
TAKES = {
    "first": lambda v, i, x, k: x > v,
    "last": lambda v, i, x, k: x >= v,
    "least": lambda v, i, x, k: x < v,
    "tvm": lambda v, i, x, k: T.Not(v >= x),
    "by index": lambda v, i, x, k: T.Or(x > v, T.And(x == v, k < i)),
    "numpy": lambda v, i, x, k: T.And(T.Not(T.isnan(v)), T.Or(x > v, T.isnan(x))),
}


def argmax(kind, rows, length, dtype="float32"):
    takes, start = TAKES[kind], T.max_value(dtype) if kind == "least" else T.min_value(dtype)

    @T.prim_func
    def func(
        X: T.Buffer((rows, length), dtype),
        K: T.Buffer((rows,), "int32"),
        V: T.Buffer((rows,), dtype),
    ):
        for i, k in T.grid(rows, length):
            with T.block("R"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    K[vi] = -1
                    V[vi] = start
                index: T.int32 = T.Select(takes(V[vi], K[vi], X[vi, vk], vk), vk, K[vi])
                value = T.Select(takes(V[vi], K[vi], X[vi, vk], vk), X[vi, vk], V[vi])
                K[vi] = index
                V[vi] = value

    return func


def argmax_with_ties(rows, length, counter=T.int32):
    """As TOPI writes it: only the index looks at ties. It may be narrower than the axis."""

    @T.prim_func
    def func(X: T.Buffer((rows, length)), K: T.Buffer((rows,), "int32"), V: T.Buffer((rows,))):
        for i, k in T.grid(rows, counter(length)):
            with T.block("R"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    K[vi] = -1
                    V[vi] = T.min_value("float32")
                wins = T.meta_var(V[vi] > X[vi, vk])
                index = T.Select(wins or (V[vi] == X[vi, vk] and K[vi] < vk), K[vi], vk)
                value = T.Select(wins, V[vi], X[vi, vk])
                K[vi] = index
                V[vi] = value

    return func


def argmax_by_if(rows, length):
    """The label comes from data, and odd labels are skipped."""

    @T.prim_func
    def func(
        X: T.Buffer((rows, length), "float32"),
        L: T.Buffer((rows, length), "int32"),
        K: T.Buffer((rows,), "int32"),
        V: T.Buffer((rows,), "float32"),
    ):
        for i, k in T.grid(rows, length):
            with T.block("R"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    K[vi] = 7
                    V[vi] = X[vi, 0] - 1
                if L[vi, vk] % 2 == 0 and X[vi, vk] > V[vi]:
                    V[vi] = X[vi, vk]
                    K[vi] = L[vi, vk]

    return func


def welford(rows, length, count="float32"):
    @T.prim_func
    def func(
        X: T.Buffer((rows, length), "float32"),
        N: T.Buffer((rows,), count),
        Mean: T.Buffer((rows,), "float32"),
        M2: T.Buffer((rows,), "float32"),
    ):
        for i, k in T.grid(rows, length):
            with T.block("R"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    N[vi] = 0
                    Mean[vi] = 0.0
                    M2[vi] = 0.0
                N[vi] += 1
                delta = X[vi, vk] - Mean[vi]
                Mean[vi] += delta / T.Cast("float32", N[vi])
                M2[vi] += delta * (X[vi, vk] - Mean[vi])

    return func


def online_softmax(rows, length):
    @T.prim_func
    def func(
        X: T.Buffer((rows, length), "float32"),
        M: T.Buffer((rows,), "float32"),
        S: T.Buffer((rows,), "float32"),
    ):
        for i, k in T.grid(rows, length):
            with T.block("R"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    M[vi] = T.min_value("float32")
                    S[vi] = 0.0
                new = T.max(M[vi], X[vi, vk])
                S[vi] = S[vi] * T.exp(M[vi] - new) + T.exp(X[vi, vk] - new)
                M[vi] = new

    return func


def reduced(combine, identity, terms, rows, length, dtype="float32", where=None):
    """`terms(x, k)` of each element of a row, through `te.comm_reducer`."""
    x, k = te.placeholder((rows, length), dtype, "X"), te.reduce_axis((0, length), "k")
    reducer = te.comm_reducer(combine, lambda *_: identity)

    def formula(i):
        return reducer(terms(x[i, k], k), axis=k, where=where and where(x[i, k], k))

    results = te.compute((rows,), formula, name="R")
    return te.create_prim_func([x, *(results if isinstance(results, tuple) else [results])])


def chan(a, b):
    count, gap = a[0] + b[0], b[1] - a[1]
    return count, a[1] + gap * b[0] / count, a[2] + b[2] + gap * gap * a[0] * b[0] / count


def guarded_chan(a, b):
    count, gap = a[0] + b[0], b[1] - a[1]
    share = te.if_then_else(count > 0, b[0] / count, 0.0)
    return count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share


def attention_states(a, b):
    peak = te.max(a[0], b[0])
    early, late = te.exp(a[0] - peak), te.exp(b[0] - peak)
    return peak, a[1] * early + b[1] * late, a[2] * early + b[2] * late


def logaddexp(a, b):
    return te.max(a, b) + tir.log1p(te.exp(-te.abs(a - b)))


def top_two(a, b):
    return te.max(a[0], b[0]), te.max(te.min(a[0], b[0]), te.max(a[1], b[1]))


def recurrence(a, b):
    """Composes `h -> h * a + b`, which does not commute."""
    return a[0] * b[0], a[1] * b[0] + b[1]


def masked(x):
    return te.if_then_else(x < -1, -INF, x)


# Each takes the number of rows and their length.
CHOICES = {kind: lambda *shape, kind=kind: argmax(kind, *shape) for kind in TAKES} | {
    "if": argmax_by_if,
    "topi": argmax_with_ties,
    "topi, int64": lambda *shape: argmax_with_ties(*shape, T.int64),
    "tvm, integers": lambda *shape: argmax("tvm", *shape, "int32"),
    "top two": lambda *shape: reduced(top_two, (-INF, -INF), lambda x, k: (x, -INF), *shape),
    "recurrence": lambda *shape: reduced(
        recurrence, (1, 0), lambda x, k: (2 * x + 1, k), *shape, "int32"
    ),
}
SUMS = {
    "welford": welford,
    "welford, integer count": lambda *shape: welford(*shape, "int32"),
    "online softmax": online_softmax,
    "chan": lambda *shape: reduced(
        chan, (0, 0, 0), lambda x, k: (1.0, x, 0.0), *shape, where=lambda x, k: x > -1
    ),
    "weighted chan": lambda *shape: reduced(
        guarded_chan, (0, 0, 0), lambda x, k: (te.max(x, 0.0), x, 0.0), *shape
    ),
    "attention": lambda *shape: reduced(
        attention_states, (-1e30, 0, 0), lambda x, k: (masked(x), 1.0, x * x), *shape
    ),
    "logaddexp": lambda *shape: reduced(logaddexp, -1e30, lambda x, k: masked(x), *shape),
}
PROGRAMS = CHOICES | SUMS


def arrays_for(name, func, seed=0):
    """Choices get many ties, and rows of infinities and NaNs."""
    rng, arrays = np.random.default_rng(seed), []
    for buffer in func.buffers:
        shape, dtype = tuple(map(int, buffer.shape)), str(buffer.dtype)
        values = rng.integers(-9, 10, shape) if name in CHOICES else rng.standard_normal(shape)
        arrays.append(values.astype(dtype))
    x = arrays[0]
    if name in CHOICES and x.dtype.kind == "f":
        x[0] = -np.inf
        for row, special in zip(x[1:], [np.nan, np.inf, np.nan], strict=False):
            row[rng.integers(0, len(row), 3)] = special
        x[3:4, 0], x[4:5, -1] = np.nan, np.nan
    return arrays
