"""Recurrences as people write them in plain loops, on rows of `n` terms."""

import numpy as np

import looptir as lt

BODIES = {
    "accumulator": """
    for i in range({m}):
        h[()] = 0
        for t in range({n}):
            h[()] = h[()] + B[i, t]
            Y[i, t] = h[()]""",
    "exclusive, with its total": """
    for i in range({m}):
        h[()] = A[i, 0]
        for t in range({n}):
            Y[i, t] = h[()]
            h[()] += B[i, t]
        L[i] = h[()] * 2""",
    "from the first element": """
    for i in range({m}):
        Y[i, 0] = B[i, 0]
        for t in range(1, {n}):
            Y[i, t] = A[i, t] * Y[i, t - 1] + B[i, t]""",
    "with a test for the first": """
    for i, t in T.grid({m}, {n}):
        if t == 0:
            Y[i, t] = B[i, t]
        else:
            Y[i, t] = T.max(Y[i, t - 1], B[i, t] + t)""",
    "in place": """
    for i in range({m}):
        for t in range(1, {n}):
            Y[i, t] += Y[i, t - 1]""",
    "backwards": """
    for i in range({m}):
        h[()] = 0
        for t in range({n} - 1, -1, -1):
            h[()] = B[i, t] - h[()] * A[i, t]
            Y[i, t] = h[()]""",
    "state as an argument": """
    for t, i in T.grid({n}, {m}):
        L[i] = A[i, t] * L[i] + B[i, t]
        Y[i, t] = L[i] + A[i, t]""",
    "segmented": """
    for i in range({m}):
        h[()] = 1
        for t in range({n}):
            g[()] = B[i, t] * 2
            if B[i, t] > 6:
                h[()] = 0
            h[()] = h[()] * A[i, t] + g[()]
            Y[i, t] = h[()]""",
    "last that was set": """
    for i in range({m}):
        h[()] = -1
        for t in range({n}):
            if B[i, t] > 6:
                h[()] = t
            Y[i, t] = h[()]""",
    "running argmax": """
    for i in range({m}):
        h[()] = -100
        g[()] = 0
        for t in range({n}):
            if B[i, t] + t // 16 > h[()]:
                h[()] = B[i, t] + t // 16
                g[()] = t
            Y[i, t] = g[()]""",
    "last state alone": """
    for i in range({m}):
        L[i] = 3
        for t in range({n}):
            L[i] = A[i, t] * L[i] + B[i, t]""",
    "across rows": """
    h[()] = 0
    for i, t in T.grid({m}, {n}):
        if A[i, t] > 0:
            h[()] += B[i, t]
        Y[i, t] = h[()]""",
    "compaction": """
    for i in range({m}):
        count[()] = 0
        for t in range({n}):
            if B[i, t] > 0:
                Y[i, count[()]] = B[i, t] + t
                count[()] += 1
        L[i] = count[()]""",
    "argmax": """
    for i in range({m}):
        h[()] = -100
        g[()] = 0
        for t in range({n}):
            if B[i, t] > h[()]:
                h[()] = B[i, t]
                g[()] = t
        L[i] = g[()]""",
}


def program(body, m, n, dtype="float32"):
    """`m` and `n` are numbers, or "m" and "n"."""
    arrays = ", ".join(f'{name}: T.Buffer(({m!r}, {n!r}), "{dtype}")' for name in "ABY")
    sizes = {"m": "A.shape[0]", "n": "A.shape[1]"}
    return lt.script.from_source(
        f'@T.prim_func\ndef main({arrays}, L: T.Buffer(({m!r},), "{dtype}")):\n'
        + "".join(f'    {name} = T.alloc_buffer((), "{dtype}")\n' for name in "hg")
        + '    count = T.alloc_buffer((), "int32")'
        + BODIES.get(body, body).format(**sizes)
    )


def arrays(m, n, dtype="float32", seed=0):
    """Small integers, and slopes of 1 and -1, so that every grouping is exact."""
    rng = np.random.default_rng(seed)
    a, (b, y) = rng.choice([-1, 1], (m, n)), rng.integers(-8, 8, (2, m, n))
    return [x.astype(dtype) for x in (a, b, y, rng.integers(-8, 8, m))]


def assert_same(func, run, m, n, dtype="float32"):
    """`run` leaves in its arrays what the interpreter does with `func`."""
    expected, found = arrays(m, n, dtype), arrays(m, n, dtype)
    lt.interpret(func, *expected)
    run(*found)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
