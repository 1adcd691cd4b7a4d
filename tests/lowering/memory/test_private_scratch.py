"""Scratch that is declared for the whole function, but private to an iteration."""

import textwrap

import numpy as np
import pytest

import looptir as lt
from looptir.ir.analysis.independence import obstacle
from looptir.ir.stmt import For
from looptir.ir.visit import walk
from looptir.script import from_source

HEAD = """
@T.prim_func
def f(A: T.Buffer((40, 4), "int32"), B: T.Buffer((40, 4), "int32")):
    t = T.alloc_buffer((4,), "int32"{scope})
"""
ROWS = "for i in range(40):"
SUM = "t[0] = 0; for k in range(4): t[0] += A[i, k]; B[i, {}] = t[0]"
# Each is a list of nests, whose lines a `;` parts.
PRIVATE = {
    "two nests": [SUM.format(0), SUM.format(1)],
    "two inner loops": [
        "for j in range(2):;  t[0] = A[i, j];  B[i, j] = t[0] * t[0];"
        "for j in range(2):;  t[0] = A[i, j + 2];  B[i, j + 2] = t[0] + 1"
    ],
    "both branches": ["if A[i, 0] > 1: t[0] = 1; else: t[0] = A[i, 1]; B[i, 0] = t[0]"],
    "under one branch": ["if A[i, 0] > 1:;  t[0] = A[i, 1];  B[i, 0] = t[0] * t[0]"],
    "a length from data": [
        "for k in range(A[i, 0]): t[k] = A[i, k] * 2; for k in range(A[i, 0]): B[i, k] = t[k]"
    ],
    "a row's histogram": [
        "for k in range(4): t[k] = 0; for k in range(4): t[A[i, k]] += 1;"
        "for k in range(4): B[i, k] = t[k]"
    ],
    "piece by piece": ["t[0] = A[i, 0]; t[1] = 7; for k in range(2): B[i, k] = t[1 - k]"],
    "a recurrence": [
        "t[0] = A[i, 0]; for k in range(1, 4): t[k] = t[k - 1] * 2 - A[i, k];"
        "for k in range(4): B[i, k] = t[3 - k]"
    ],
    "a while": ["t[0] = A[i, 0] + 5; while t[0] > 2: t[0] -= 2; B[i, 0] = t[0]"] * 2,
}
CARRIED = {
    "into the next nest": [SUM.format(0), "B[i, 1] = t[0]"],
    "from the nest before": ["t[1] = A[i, 0]", "t[0] = t[1] + i; t[1] = t[0]; B[i, 0] = t[0]"],
    "one branch": ["if A[i, 0] > 1: t[0] = i; B[i, 0] = t[0]"],
    "a test that changes": [
        "if B[i, 0] > 0: t[0] = i; B[i, 0] = 1; if B[i, 0] > 0: B[i, 1] = t[0]"
    ],
    "a longer read": ["for k in range(A[i, 0]): t[k] = i; for k in range(A[i, 1]): B[i, k] = t[k]"],
    "a missing piece": ["t[0] = i; t[1] = i; B[i, 0] = t[2]; t[2] = i"],
}


def program(nests, scope=""):
    def lines(nest):
        return [x if x.startswith("  ") else x.strip() for x in nest.split(";")]

    text = "\n".join(f"{ROWS}\n" + textwrap.indent("\n".join(lines(x)), "    ") for x in nests)
    return from_source(HEAD.format(scope=scope) + textwrap.indent(text, "    "))


@pytest.mark.parametrize("name", PRIVATE)
@pytest.mark.parametrize("scope", ["", ', scope="local"'])
def test_private_scratch_leaves_a_loop_free(name, scope):
    func = program(PRIVATE[name], scope)
    assert not any(
        obstacle(func, x) for x in walk(func.body) if isinstance(x, For) and x.var.name in "ij"
    )
    a = np.random.default_rng(0).integers(0, 4, (40, 4), "int32")
    lt.interpret(func, a, expected := np.zeros_like(a))
    on_cpu = lt.Schedule(func)
    on_cpu.infer_blocks()
    for block in on_cpu.get_child_blocks(on_cpu.get_block("root")):
        on_cpu.parallel(on_cpu.get_loops(block)[0])
    on_gpu = lt.auto_schedule(func, "cuda-sim")
    assert "one thread" not in on_gpu.explain() and "one block" not in on_gpu.explain()
    for sch, target in [(on_cpu, "c"), (on_gpu, "cuda-sim")][bool(scope) :]:
        lt.build(sch, target)(a, b := np.zeros_like(a))
        np.testing.assert_array_equal(b, expected)


@pytest.mark.parametrize("name", CARRIED)
def test_scratch_that_carries_a_value_ties_its_loop(name):
    func = program(CARRIED[name])
    rows = [x for x in walk(func.body) if isinstance(x, For) and x.var.name == "i"]
    assert obstacle(func, rows[-1 if name == "from the nest before" else 0])
