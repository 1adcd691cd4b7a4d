"""Short kernels on one tile in registers."""

import textwrap

import numpy as np

import looptir as lt
from looptir.intrin.tensor_core.fragments import accumulator_layout
from tests.lowering.kernels import kernel
from tests.support.backends import build
from tests.support.gemms import small_integers

ROWS = lt.layout.fragment([(4, -1, 0), (8, -1, 1)], [(2, -1, 8)])
_HEAD = """
def f(A: T.Buffer(({m}, 16)), C: T.Buffer(({m}, 16)), D: T.Buffer(({m},))):
    X = T.alloc_buffer(({m}, 16), scope="fragment", layout=layout)
    Y = T.alloc_buffer(({m}, 16), scope="fragment")
    r = T.alloc_buffer(({m},), scope="fragment", layout=rows)
    s = T.alloc_buffer(({m},), scope="fragment")
    t = T.alloc_buffer((), scope="local")
    for w in T.thread_binding(1, "{group}", annotations={{"fast_math": {fast}}}):
        for i, j in T.grid({m}, 16): X[i, j] = A[i, j]
"""


def on_tile(body, warps=1, fast_math=False, rows=None):
    """X holds A, laid out as an accumulator. Y, r and s are fragments, and t is local."""
    group = "warp" if warps == 1 else "warpgroup"
    head = _HEAD.format(m=16 * warps, group=group, fast=fast_math)
    text = head + textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8)
    return kernel(text, layout=accumulator_layout(16 * warps, 16, warps), rows=rows)


def results(func, target, a=None):
    """C and D, on a target or else by the interpreter."""
    shapes = (tuple(map(int, buffer.shape)) for buffer in func.buffers)
    own, c, d = (small_integers(shape, "float32", seed) for seed, shape in enumerate(shapes))
    arrays = (own if a is None else a, c, d)
    build(func, target)(*arrays) if target else lt.interpret(func, *arrays)
    return np.column_stack([c, d])


def agrees_with_the_interpreter(func, target, a=None):
    np.testing.assert_array_equal(results(func, target, a), results(func, None, a))
