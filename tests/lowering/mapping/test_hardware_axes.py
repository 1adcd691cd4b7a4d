"""Hardware axes, cooperative copies, and the mappings that a build refuses."""

import textwrap

import numpy as np
import pytest

import looptir as lt
from tests.support.backends import build
from tests.support.block_motion import numbers, schedule
from tests.support.lowering import bind, check, check_gemm, elementwise, kernel_text, tiled_gemm


def test_all_six_axes_with_ragged_edges(target):
    sch, (i, j) = elementwise((29, 31), "A[{}] + vi * 100 + vj")
    bz, tz, by, ty = sch.split(i, [None, 2, 3, 2])
    bx, tx = sch.split(j, [None, 5])
    bind(sch, bx=bx, by=by, bz=bz, tx=tx, ty=ty, tz=tz)
    a, (i, j) = numbers(29, 31), np.indices((29, 31), "float32")
    check(sch, target, [a], a + i * 100 + j)


@pytest.mark.parametrize("sizes", [(13, 21, 7), (12, 22, 6)], ids=["in a vector", "between two"])
def test_ragged_tiles_with_cooperative_copies(target, sizes):
    check_gemm(tiled_gemm(*sizes)[0], target, *sizes)


def test_a_single_row_under_a_tile_of_many(target):
    check_gemm(tiled_gemm(1, 16, "k", sizes="k", virtual=2)[0], target, 1, 16, 6)


def test_what_no_thread_loop_holds_runs_on_one_thread(target):
    text = """
    for b in T.thread_binding(2, "blockIdx.x"):
        C[b, 0] = A[b, 0]
        C[b, 0] = C[b, 0] * 3.0
        for t in T.thread_binding(7, "threadIdx.x"):
            C[b, t + 1] = C[b, 0] + A[b, t + 1]
    """
    a = numbers(2, 8) + 5
    expected = a + a[:, :1] * 3
    expected[:, 0] = a[:, 0] * 3
    mod = check(schedule({"A": (2, 8), "C": (2, 8)}, {}, text), target, [a], expected)
    assert "if (t == 0)" in kernel_text(mod)


def loop(var, extent, axis, *body):
    head = f'for {var} in T.thread_binding({extent}, "{axis}"):'
    return "\n".join([head, textwrap.indent("\n".join(body), "    ")])


def threads(var, *body, extent=8):
    return loop(var, extent, "threadIdx.x", *body)


def blocks(*body, extent=8):
    return loop("b", extent, "blockIdx.x", *body)


def spread(*body):
    head = 'for d in T.serial(8, annotations={"distribute": True}):'
    return "\n".join([head, textwrap.indent("\n".join(body), "    ")])


REFUSALS = {
    "no loop of this nest is bound": "for i in range(8):\n    C[i, 0] = A[i, 0]",
    "means CPU threads": "for i in T.parallel(8):\n    C[i, 0] = A[i, 0]",
    "is not known at the launch": threads("t", "V[t] = 1.0", extent="n"),
    "both bound to blockIdx.x": loop(
        "y", 1, "blockIdx.y", blocks("C[b, 0] = 1.0"), blocks("C[b, 1] = 1.0")
    ),
    "has extent 8 at t but 4": blocks(
        threads("t", "C[b, t] = 1.0"), threads("u", "C[b, u] = 2.0", extent=4)
    ),
    "runs in the kernel but outside b": threads("t", "C[0, t] = 1.0", blocks("A[b, t] = 1.0")),
    'the "warp" binding needs 32': loop("w", 8, "warp", threads("t", "C[w, t] = 1.0")),
    "2048 threads": threads("t", "W[t] = 1.0", extent=2048),
    "threadIdx.z has extent 65": loop("t", 65, "threadIdx.z", "W[t] = 1.0"),
    "cluster.x has extent 16": loop("t", 16, "cluster.x", "W[t] = 1.0"),
    "70,000 thread blocks along blockIdx.y": loop("t", 70_000, "blockIdx.y", "W[t] = 1.0"),
    "iteration t=0 writes C": threads("t", "C[t + 1, 0] = C[t, 0]", extent=7),
    "iterations of b run side by side": blocks("for k in range(7):\n    C[k + 1, b] = C[k, 7 - b]"),
    "iterations of v run side by side": blocks(
        "for v in T.vectorized(4):\n    C[b, v + 1] = C[b, v]"
    ),
    "iterations of d run side by side": blocks(spread("C[b, 0] = C[b, 0] * 2.0 + A[b, d]")),
    "is bound already": blocks(spread(loop("v", 2, "vthread.x", "W[b * 16 + d * 2 + v] = 1.0"))),
    "u binds threadIdx.x again": threads("t", threads("u", "C[t, u] = A[t, u]")),
    "ends with its kernel": threads("t", "S[t] = 1.0") + "\n" + threads("t", "C[0, t] = S[t]"),
    "which no two thread blocks share": "for k in range(2):\n"
    + textwrap.indent(blocks("if k == 1:\n    C[b, 0] = S[b]", "S[b] = A[b, k]"), "    "),
    "another thread along threadIdx.x stored": blocks(
        threads("t", "L[t] = A[b, t]"), threads("u", "C[b, u] = L[7 - u]")
    ),
    "outlives the iteration that stores it": blocks(spread("L[d] = A[b, d]"), "C[b, 0] = L[3]"),
    "all iterations would share it": blocks(spread("S[0] = A[b, d]", "C[b, d] = S[0]")),
    "its size must be a constant": blocks(
        "for i in range(n):\n    R[i] = V[i]",
        "for i in range(n):\n    V[i] = R[n - 1 - i]",
        extent=1,
    ),
    "bytes of shared memory": blocks(
        "for i in range(70000):\n    H[i] = W[i]",
        "for i in range(70000):\n    W[i] = H[69999 - i]",
        extent=1,
    ),
    "some may never arrive": blocks(
        loop(
            "y",
            3,
            "threadIdx.y",
            "if y < 2:",
            textwrap.indent(threads("t", "S[t] = A[y, t] + 1.0"), "    "),
            textwrap.indent(threads("u", "C[y, u] = S[7 - u]"), "    "),
        ),
        extent=1,
    ),
    "a vectorized loop has a constant extent": blocks(
        "for v in T.vectorized(n):\n    V[v] = 1.0", extent=1
    ),
}
SCRATCH = """
S = T.alloc_buffer((8,), "float32", scope="shared")
H = T.alloc_buffer((70000,), "float32", scope="shared")
L = T.alloc_buffer((8,), "float32", scope="local")
R = T.alloc_buffer((n,), "float32", scope="local")
"""


@pytest.mark.parametrize("message", REFUSALS)
def test_a_wrong_mapping_is_refused(message):
    buffers = {"A": (8, 8), "C": (8, 8), "V": ("n",), "W": (70_000,)}
    sch = schedule(buffers, {}, SCRATCH, REFUSALS[message], sizes="n")
    with pytest.raises(lt.BuildError, match="instead:") as refusal:
        build(sch, "cuda-sim")
    assert message in " ".join(str(refusal.value).split())


def test_clusters_need_hopper():
    sch, (i,) = elementwise((2,))
    sch.bind(i, "cluster.x")
    with pytest.raises(lt.BuildError, match="clusters need sm_90"):
        lt.build(sch, target="cuda -arch=sm_89")


def test_a_nest_on_a_fragment_needs_every_lane():
    layout = "T.fragment([(32, -2, 1)], [])"
    fragment = f'F = T.alloc_buffer((32, 1), "float32", scope="fragment", layout={layout})'
    fill = "for d in T.serial(32, annotations={'distribute': True}):\n    F[d, 0] = W[d + t]"
    sch = schedule({"W": (64,)}, {}, fragment, threads("t", fill, extent=32))
    with pytest.raises(lt.BuildError, match="all lanes of a warp must run this together"):
        build(sch, "cuda-sim")
