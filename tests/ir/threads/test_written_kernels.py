"""Kernels that a script writes for threads: claims, lockstep, and loops on the host."""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import looptir as lt
from looptir.lowering import lower
from looptir.runtime.export.plan import read_program, write_program
from looptir.runtime.export.values import Stored
from looptir.script import from_source
from looptir.script import tir as T
from tests.support.backends import build
from tests.support.block_motion import numbers
from tests.support.fuzz.lockstep import Writer

SUM = T.comm_reducer(lambda x, y: x + y, [T.float32(0)])


def results(func, target, *args):
    """What the interpreter leaves in the arrays, and what the target does."""
    lt.ir.assert_structural_equal(from_source(func.script()), func)
    for run in (lambda *given: lt.interpret(func, *given), build(func, target)):
        copies = [x.copy() if isinstance(x, np.ndarray) else x for x in args]
        run(*copies)
        yield copies


def kernel(body, buffers="", signature='A: T.Buffer((2, 32), "int32")'):
    lines = [
        *buffers.splitlines(),
        'for b in T.thread_binding(2, "blockIdx.x"):',
        '    for t in T.thread_binding(32, "threadIdx.x"):',
        *(f"        {line}" for line in body.splitlines()),
    ]
    return from_source(f"@T.prim_func\ndef f({signature}):\n    " + "\n    ".join(lines))


SHARED = 'S = T.alloc_buffer((32,), "int32", scope="shared")'
LOCAL = 'L = T.alloc_buffer((1,), "int32", scope="local")'
SCAN = "for n in range(5):\n    if t >= 1 << n:\n        S[t] += S[t - (1 << n)]"
CASES = {
    "shared under the loop": (
        f'with T.block("b"):\n    {SHARED}\n    S[t] = A[b, t]\n    A[b, t] = S[31 - t]',
        "",
        lambda a: a[:, ::-1],
    ),
    "one thread overwrites": (
        f'with T.block("b"):\n    {SHARED}\n    S[t] = A[b, t]\n    if t == 0:\n        S[1] = 50'
        "\n    A[b, t] = S[t]",
        "",
        lambda a: np.where(np.arange(32) == 1, 50, a),
    ),
    "threads that store over each other keep their copies": (
        f'with T.block("b"):\n    {SHARED}\n    S[0] = A[b, t]\n    A[b, t] = S[0] + 1',
        "",
        lambda a: a + 1,
    ),
    "all read before any stores": (
        f"S[t] = A[b, t]\n{SCAN}\nA[b, t] = S[t]",
        SHARED,
        lambda a: a.cumsum(1),
    ),
    "all store the same": ("x = A[b, 0]\nA[b, 0] = x + 1", "", lambda a: a + (np.arange(32) == 0)),
    "a place from a register": (
        "L[0] = 31 - t\nx = A[b, t]\nT.tvm_storage_sync('shared')\nA[b, L[0]] = x",
        LOCAL,
        lambda a: a[:, ::-1],
    ),
    "atomics": (
        "S[t] = 0\nT.atomic_add(S[A[b, t] % 32], 1)\nA[b, t] = S[t]",
        SHARED,
        lambda a: [np.bincount(row % 32, minlength=32) for row in a],
    ),
    "a sum by shuffles": (
        "L[0] = A[b, t]\nmask = T.tvm_warp_activemask()\nfor n in range(3):\n"
        "    L[0] += T.tvm_warp_shuffle_down(mask, L[0], 4 >> n, 8, 32)\n"
        "A[b, t] = T.tvm_warp_shuffle(mask, L[0], 0, 8, 32)",
        LOCAL,
        lambda a: a.reshape(2, 4, 8).sum(2).repeat(8, 1),
    ),
    "shuffles past the ends, in some lanes": (
        "if t < 16:\n    x = T.tvm_warp_shuffle_up(0, A[b, t], 2, 16, 32)\n"
        "    A[b, t] = T.tvm_warp_shuffle_down(0, x, 3, 16, 32)",
        "",
        lambda a: a[:, np.r_[1:14, 11:14, 16:32]],
    ),
    "tickets": (
        "S[t] = 0\nticket = T.atomic_add(S[0], 1)\nT.tvm_storage_sync('shared')\n"
        "A[b, ticket] = ticket",
        SHARED,
        lambda a: [range(32)] * 2,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_threads_that_work_together(name, target):
    body, buffers, expected = CASES[name]
    for (found,) in results(kernel(body, buffers), target, a := numbers(2, 32, dtype="int32")):
        assert_array_equal(found, expected(a))


@pytest.mark.parametrize("seed", [0, 1, 6, 8, 26, 88, 228])
def test_random_kernels_do_what_the_interpreter_says(seed, target):
    writer = Writer(seed)
    a = np.random.default_rng(seed).integers(0, 50, (2, writer.n)).astype("int32")
    (_, expected), (_, found) = results(from_source(writer.script()), target, a, np.zeros_like(a))
    assert expected.any()
    assert_array_equal(found, expected)


def test_a_local_buffer_goes_with_its_thread_from_loop_to_loop(target):
    @T.prim_func
    def func(A: T.Buffer((32,), "int32")):
        L = T.alloc_buffer((1,), "int32", scope="local")
        for _ in T.thread_binding(1, "blockIdx.x"):
            for t in T.thread_binding(32, "threadIdx.x"):
                L[0] = A[31 - t]
            for t in T.thread_binding(32, "threadIdx.x"):
                A[t] = L[0]

    for (found,) in results(func, target, a := numbers(32, dtype="int32")):
        assert_array_equal(found, a[::-1])


SCATTER = 'A: T.Buffer((64,), "int32"), Slot: T.Buffer((2, 32), "int32")'


@pytest.mark.parametrize("body", ["A[Slot[b, t]] = t", "L[0] = Slot[b, t]\nA[L[0]] = t"])
def test_a_claim_is_taken_and_the_simulator_checks_it(body):
    func = kernel(body, LOCAL, SCATTER)
    slots = np.random.default_rng(0).permutation(64).astype("int32").reshape(2, 32)
    for target in ("cuda-sim", "c"):
        for found, _ in results(func, target, np.zeros(64, "int32"), slots):
            assert_array_equal(found[slots], [range(32)] * 2)
    slots[0, 1] = slots[0, 0]
    with pytest.raises(lt.SimulationError, match="race"):
        lt.build(func, "cuda-sim")(np.zeros(64, "int32"), slots)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("A[b, t] = A[b, (t + 1) % 32]", "iteration t=. writes"),
        ("A[b, 0] += t", "both write"),
        ("A[0, t] = b\nT.tvm_storage_sync('shared')", "iterations of b run side by side"),
        ("if t == 0:\n    L[0] = 0\nL[0] += A[b, t]\nA[b, t] = L[0]", "side by side"),
    ],
)
def test_a_claim_with_a_witness_is_refused(body, message):
    with pytest.raises(lt.BuildError, match=message):
        lt.build(kernel(body, LOCAL), "cuda-sim")


def test_a_binding_that_a_step_makes_is_no_claim():
    func = from_source(
        kernel("A[Slot[b, t]] = t", "", SCATTER)
        .script()
        .replace('T.thread_binding(32, thread="threadIdx.x")', "range(32)")
    )
    sch = lt.Schedule(func)
    sch.infer_blocks()
    with pytest.raises(lt.ScheduleError, match="could not be proved"):
        sch.bind(sch.get_loops("A")[-1], "threadIdx.x")


def test_a_broken_promise_and_the_cpu_are_told():
    func = kernel("if T.tvm_thread_invariant(A[b, t] > 0):\n    A[b, t] = 0")
    with pytest.raises(lt.SimulationError, match="threads disagree"):
        lt.interpret(func, numbers(2, 32, dtype="int32"))
    with pytest.raises(lt.BuildError, match="threads work together"):
        lt.build(func, "c")


def test_steps_stay_where_threads_do_not_meet():
    nest = 'for i in range(2):\n  with T.block("{}"):\n    v = T.axis.S(2, i)\n    {}\n'
    fill = nest.format("fill", "S[t // 2 * 2 + v] = A[b, t // 2 * 2 + v]")
    sch = lt.Schedule(
        kernel(
            f"{fill}T.tvm_storage_sync('shared')\n"
            + nest.format("use", "A[b, t] = S[(t + v) % 32]"),
            SHARED,
        )
    )
    for step in (
        lambda: sch.compute_at("fill", sch.get_loops("use")[-1]),
        lambda: sch.set_scope("fill", 0, "local"),
    ):
        with pytest.raises(lt.ScheduleError):
            step()
    sch.unroll(sch.split(sch.get_loops("use")[-1], [1, 2])[1])
    for (found,) in results(sch.func, "cuda-sim", a := numbers(2, 32, dtype="int32")):
        assert_array_equal(found, np.roll(a, -1, 1))


def test_paged_decode(target):
    """Each row of threads takes every other key. Its lanes join a dot product."""

    @T.prim_func
    def decode(
        Q: T.Buffer((3, 16)),
        Pages: T.Buffer((6, 2, 4, 16)),
        Table: T.Buffer((3, 3), "int32"),
        Length: T.Buffer((3,), "int32"),
        Out: T.Buffer((3, 16)),
    ):
        b = T.launch_thread("blockIdx.x", 3)
        Parts = T.decl_buffer((2, 17), scope="shared")
        ty = T.launch_thread("threadIdx.y", 2)
        tx = T.launch_thread("threadIdx.x", 16)
        state, step = T.decl_buffer((3,), scope="local"), T.decl_buffer((), "int32", scope="local")
        state[0], state[1], step[()] = 0, 0, 0
        while T.tvm_thread_invariant(step[()] < Length[b]):
            key = T.min(step[()] + ty, Length[b] - 1)
            page, slot = T.meta_var(divmod(key, 4))
            with T.attr(SUM, "reduce_scope", T.reinterpret("handle", T.uint64(0))):
                term = Q[b, tx] * Pages[Table[b, page], 0, slot, tx]
                T.tvm_thread_allreduce(T.uint32(1), term, True, state[2], tx)
            if step[()] + ty < Length[b]:
                state[0] += T.exp(state[2])
                state[1] += T.exp(state[2]) * Pages[Table[b, page], 1, slot, tx]
            step[()] += 2
        Parts[ty, tx], Parts[ty, 16] = state[1], state[0]
        Out[b, tx] = (Parts[0, tx] + Parts[1, tx]) / T.max(Parts[0, 16] + Parts[1, 16], 1e-9)

    q, pages, lengths = numbers(3, 16) / 8, numbers(6, 2, 4, 16) / 8, np.int32([9, 0, 4])
    table = np.int32([[4, 0, 2], [0, 0, 0], [5, 0, 0]])
    for *_, out in results(decode, target, q, pages, table, lengths, np.ones((3, 16), "float32")):
        for row, count in enumerate(lengths):
            keys, values = (pages[table[row], side].reshape(-1, 16)[:count] for side in (0, 1))
            weights = np.exp(keys @ q[row])
            assert_allclose(out[row], weights @ values / max(weights.sum(), 1e-9), atol=1e-5)


@pytest.mark.parametrize("has_threads", [False, True])
def test_steps_share_out_the_tiles_of_a_persistent_loop(has_threads, target):
    """Thread blocks walk a ragged batch. The output's rows start where a register says."""

    @T.macro
    def walk(b, X, W, Ends, Y):
        with T.block("walk"):
            at = T.alloc_buffer((1,), "int32", scope="local")
            Tile = T.alloc_buffer((4, 8), scope="shared")
            at[0] = b
            while T.tvm_thread_invariant(at[0] < 3):
                group: T.int32 = at[0]
                for i, k in T.grid(4, 8):
                    with T.block("load"):
                        vi, vk = T.axis.remap("SS", [i, k])
                        Tile[vi, vk] = X[Ends[group] + vi, vk] if Ends[group] + vi < 9 else 0.0
                T.tvm_storage_sync("shared")
                for i, j in T.grid(4, 8):
                    with T.block("store"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        if Ends[group] + vi < Ends[group + 1]:
                            Y[Ends[group] + vi, vj] = Tile[vi, 7 - vj] * W[group]
                at[0] += 2

    @T.prim_func
    def func(
        X: T.Buffer((9, 8)), W: T.Buffer((3,)), Ends: T.Buffer((4,), "int32"), Y: T.Buffer((9, 8))
    ):
        for b in T.thread_binding(2, "blockIdx.x"):
            if has_threads:
                for _ in T.thread_binding(32, "threadIdx.x"):
                    walk(b, X, W, Ends, Y)
            else:
                walk(b, X, W, Ends, Y)

    sch = lt.Schedule(func)
    for block in ("load", "store"):
        sch.bind(sch.fuse(*sch.get_loops(block)[-2:]), "threadIdx.x")
    x, w, ends = numbers(9, 8), np.float32([1, 2, 3]), np.int32([0, 4, 6, 9])
    for *_, y in results(sch.func, target, x, w, ends, np.zeros_like(x)):
        assert_array_equal(y, x[:, ::-1] * np.repeat(w, np.diff(ends))[:, None])


@T.prim_func
def doubling_scan(A: T.Buffer(("n",), "int32"), rounds: T.int32):
    """Each round has a smaller grid, and needs all of the one before."""
    n = A.shape[0]
    Old = T.alloc_buffer((n,), "int32")
    for step in range(rounds):
        gap = 1 << step
        if gap < n:
            for b in T.thread_binding(n, "blockIdx.x"):
                Old[b] = A[b]
            for b in T.thread_binding(n - gap, "blockIdx.x"):
                A[b + gap] = Old[b + gap] + Old[b]


def test_a_loop_around_kernels_runs_on_the_host(target):
    mod, a = build(doubling_scan, target), numbers(11, dtype="int32")
    for rounds, expected in [(5, a.cumsum()), (0, a), (1, a + np.r_[0, a[:-1]])]:
        mod(found := a.copy(), rounds)
        assert_array_equal(found, expected)


def test_a_host_loop_around_one_kernel(target):
    @T.prim_func
    def func(A: T.Buffer((4, 8), "int32")):
        for step in range(3):
            for b in T.thread_binding(8, "blockIdx.x"):
                A[step + 1, b] = A[step, 7 - b] + 1

    build(func, target)(a := numbers(4, 8, dtype="int32"))
    assert_array_equal(a[3], a[0, ::-1] + 3)


def test_an_exported_plan_keeps_the_loops_of_the_host():
    program = lower(doubling_scan, lt.Target("cuda -arch=sm_80").limits)
    stored = read_program(Stored(json.loads(json.dumps(write_program(program))), "plan"))
    first, second = (kernel.repeats for kernel in stored.kernels)
    assert first == second
    assert [str(extent) for _, extent in first] == [str(x) for _, x in program.kernels[0].repeats]


@pytest.mark.parametrize("by_steps", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        "if L[0] > 0:\n    Any[0] = 1",
        "for k in range(L[0]):\n    Any[0] = 1",
        "for k in range(A[b, t]):\n    Any[0] = 1",
        "while L[0] > 0:\n    Any[0] = 1\n    L[0] -= 1",
        "if L[0] > 0:\n    T.atomic_add(Any[0], 1)",
    ],
)
def test_any_thread_may_be_the_one_that_stores(body, by_steps, target):
    signature = 'A: T.Buffer((2, 32), "int32"), Any: T.Buffer((1,), "int32")'
    func = kernel(f'with T.block("set"):\n    L[0] = A[b, t]\n{body}', LOCAL, signature)
    if by_steps:
        plain = re.sub(r"T.thread_binding\((\d+).*\)", r"range(\1)", func.script())
        sch = lt.Schedule(from_source(plain))
        for loop, axis in zip(sch.get_loops("set"), ("blockIdx.x", "threadIdx.x"), strict=True):
            sch.bind(loop, axis)
        func = sch.func
    a = np.int32(np.arange(64).reshape(2, 32) == 37)
    for _, found in results(func, target, a, np.zeros(1, "int32")):
        assert found == 1
