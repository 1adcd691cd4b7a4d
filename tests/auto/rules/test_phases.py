"""Tiles that go through phases get a thread block each."""

import numpy as np

import looptir as lt
from looptir.script import tir as T
from tests.support.auto import fields


@T.prim_func
def smooth(X: T.Buffer(("m", 200), "int32"), Y: T.Buffer(("m", 200), "int32")):
    old = T.alloc_buffer((200,), "int32")
    new = T.alloc_buffer((200,), "int32")
    for i in range(X.shape[0]):
        for j in range(200):
            old[j] = X[i, j]
        for _ in range(3):
            for j in range(200):
                new[j] = old[(j + 1) % 200] - old[(j + 199) % 200]
            for j in range(200):
                old[j] = new[j]
        for j in range(200):
            Y[i, j] = old[j]


def test_a_stencil_in_plain_loops(target):
    sch = lt.auto_schedule(smooth, target)
    assert fields(sch, "chosen") == ["256 threads take each tile through its phases"]
    x = np.random.default_rng(0).integers(-99, 99, (3, 200), "int32")
    y = np.empty_like(x)
    lt.build(sch, target)(x, y)
    for _ in range(3):
        x = np.roll(x, -1, 1) - np.roll(x, 1, 1)
    np.testing.assert_array_equal(y, x)
