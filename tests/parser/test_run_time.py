"""`while`, `assert` and `print`, from the script to every target."""

import numpy as np
import pytest

import looptir as lt
from looptir.script import from_source
from looptir.script import tir as T
from tests.support.backends import ALL_TARGETS, GPU_TARGETS, build

EVERYWHERE = pytest.mark.parametrize("target", ["interpreter", *ALL_TARGETS])


def run(func, target, *args):
    lt.ir.assert_structural_equal(func, from_source(func.script()))
    if target == "interpreter":
        return lt.interpret(func, *args)
    mod = build(func, target)
    if target != "cuda":
        return mod(*args)
    held = [lt.nd.array(x, lt.cuda()) if isinstance(x, np.ndarray) else x for x in args]
    mod(*held)
    lt.cuda().sync()
    for old, new in zip(args, held, strict=True):
        if isinstance(old, np.ndarray):
            old[...] = new.numpy()
    return None


@T.prim_func
def collatz(Start: T.Buffer((40,), "int32"), Steps: T.Buffer((40,), "int32")):
    for i in T.thread_binding(40, thread="threadIdx.x"):
        with T.block("count"):
            vi = T.axis.spatial(40, i)
            n = T.alloc_buffer((), "int32", scope="local")
            n[()] = Start[vi]
            Steps[vi] = 0
            while n[()] != 1:
                n[()] = T.if_then_else(n[()] % 2 == 0, n[()] // 2, 3 * n[()] + 1)
                Steps[vi] += 1


def collatz_steps(n):
    return 0 if n == 1 else 1 + collatz_steps(n // 2 if n % 2 == 0 else 3 * n + 1)


@EVERYWHERE
def test_while_runs_until_its_condition_fails(target):
    start, steps = np.arange(1, 41, dtype="int32"), np.full(40, -1, "int32")
    run(collatz, target, start, steps)
    assert steps.tolist() == [collatz_steps(n) for n in range(1, 41)]


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_threads_meet_before_they_test_a_shared_condition(target):
    @T.prim_func
    def rotate(A: T.Buffer((64,), "int32"), Turns: T.Buffer((1,), "int32")):
        for _ in T.thread_binding(1, thread="blockIdx.x"):
            with T.block("all"):
                Copy = T.alloc_buffer((64,), "int32", scope="shared")
                while A[0] != 0:
                    for t in T.thread_binding(64, thread="threadIdx.x"):
                        Copy[t] = A[t]
                    for t in T.thread_binding(64, thread="threadIdx.x"):
                        A[t] = Copy[(t + 1) % 64]
                    Turns[0] += 1

    a, turns = np.roll(np.arange(64, dtype="int32"), 5), np.zeros(1, "int32")
    run(rotate, target, a, turns)
    assert (a.tolist(), turns[0]) == (list(range(64)), 5)


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_threads_leave_a_loop_with_barriers_together_after_an_error(target):
    @T.prim_func
    def stuck(At: T.Buffer((64,), "int32"), A: T.Buffer((64,), "int32")):
        for _ in T.thread_binding(1, thread="blockIdx.x"):
            with T.block("all"):
                Turn = T.alloc_buffer((1,), "int32", scope="shared")
                Turn[0] = 0
                while Turn[0] >= 0:
                    Turn[0] += 1
                    for t in T.thread_binding(64, thread="threadIdx.x"):
                        if Turn[0] == 1023:  # just as the word is read
                            A[t] = At[At[t]]

    with pytest.raises(lt.SimulationError, match="out of bounds"):
        run(stuck, target, np.arange(1, 65, dtype="int32"), np.zeros(64, "int32"))


@EVERYWHERE
def test_a_link_out_of_bounds_ends_the_loop_with_an_error(target):
    @T.prim_func
    def chase(Next: T.Buffer((4,), "int32"), At: T.Buffer((2,), "int32")):
        for i in T.thread_binding(2, thread="threadIdx.x"):
            while At[i] >= 0:
                At[i] = Next[At[i]]

    with pytest.raises(lt.SimulationError, match="out of bounds"):
        run(chase, target, np.int32([1, 9, -1, 2]), np.int32([0, 3]))


def test_steps_go_around_a_while_loop_and_inside_it():
    @T.prim_func
    def halve(A: T.Buffer((6, 8), "int32")):
        for i in range(6):
            while A[i, 0] > 3:
                for j in range(8):
                    with T.block("half"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        A[vi, vj] //= 2

    sch = lt.Schedule(halve)
    i, repeat, j = sch.get_loops("half")
    with pytest.raises(lt.ScheduleError, match="decides whether there is another"):
        sch.split(repeat, [None, 2])
    with pytest.raises(lt.ScheduleError, match="which the nest writes"):
        sch.reorder(j, i)
    sch.parallel(sch.split(i, [None, 4])[0])
    sch.vectorize(sch.split(j, [None, 4])[1])
    a = np.arange(48, dtype="int32").reshape(6, 8)
    expected = a >> np.int32([0, 2, 3, 3, 4, 4])[:, None]
    run(sch.func, "c", a)
    np.testing.assert_array_equal(a, expected)


def test_a_producer_is_not_inlined_into_a_condition_that_outlives_its_input():
    @T.prim_func
    def func(Limit: T.Buffer((1,), "int32"), N: T.Buffer((1,), "int32")):
        Twice = T.alloc_buffer((1,), "int32")
        with T.block("twice"):
            Twice[0] = Limit[0] * 2
        with T.block("count"):
            while N[0] < Twice[0]:
                N[0] += 1
                Limit[0] -= 1

    with pytest.raises(lt.ScheduleError):
        lt.Schedule(func).compute_inline("twice")


def test_a_macro_argument_keeps_its_value_in_a_condition():
    @T.macro
    def count_up(A, limit):
        while A[0] < limit:
            A[0] += 1
            A[1] -= 1

    @T.prim_func
    def func(A: T.Buffer((2,), "int32")):
        count_up(A, A[1])

    run(func, "c", a := np.int32([0, 6]))
    assert a.tolist() == [6, 0]


@T.prim_func
def roots(A: T.Buffer((64,)), B: T.Buffer((64,))):
    for i in T.thread_binding(64, thread="threadIdx.x"):
        assert A[i] >= 0, 'a "negative" input'
        B[i] = T.sqrt(A[i])


@EVERYWHERE
def test_assert_fails_the_call_with_its_message(target):
    a, b = np.arange(64, dtype="float32") ** 2, np.zeros(64, "float32")
    run(roots, target, a, b)
    assert b.tolist() == list(range(64))
    a[17] = -1
    with pytest.raises(lt.CheckError, match='roots: an assertion failed: a "negative" input'):
        run(roots, target, a, b)
    assert b[17] == 17


@EVERYWHERE
def test_assert_at_the_top_of_a_function(target):
    @T.prim_func
    def pick(A: T.Buffer((6,)), at: T.int32, B: T.Buffer((1,))):
        with T.Assert(at < 6, "beyond the end"):
            assert A[0] < A[1]
            for _ in T.thread_binding(1, thread="threadIdx.x"):
                B[0] = A[at]

    a, b = np.arange(6, dtype="float32"), np.zeros(1, "float32")
    run(pick, target, a, 4, b)
    assert b[0] == 4
    with pytest.raises(lt.ArgumentError, match="beyond the end"):
        run(pick, target, a, 6, b)
    with pytest.raises(lt.CheckError, match=r"A\[0\] < A\[1\]"):
        run(pick, target, -a, 4, b)


def test_a_stored_module_keeps_its_assertions(tmp_path):
    lt.build(roots, target="c").export(tmp_path / "roots.ltm")
    with pytest.raises(lt.CheckError, match="negative"):
        lt.load(tmp_path / "roots.ltm")(np.full(64, -1, "float32"), np.zeros(64, "float32"))


@pytest.mark.parametrize("target", ["interpreter", "c", "cuda-sim"])
def test_print_gives_a_line_for_each_time_that_it_is_reached(target, capfd):
    @T.prim_func
    def show(A: T.Buffer((2, 3), "float16"), N: T.Buffer((2,), "uint64")):
        for b in T.thread_binding(2, thread="blockIdx.x"):
            print("100%d row", b, N[b])
            for t in T.thread_binding(3, thread="threadIdx.x"):
                if t != 1:
                    T.print(f"A[{b}, {t}] = {A[b, t]}", t > 0, sep="; ")

    run(show, target, np.float16([[0.1, 1, 2], [3, 4, np.inf]]), np.uint64([7, 2**64 - 1]))
    assert sorted(capfd.readouterr().out.splitlines()) == [
        "100%d row 0 7",
        f"100%d row 1 {2**64 - 1}",
        *("A[0, 0] = 0.099976; 0", "A[0, 2] = 2; 1", "A[1, 0] = 3; 0", "A[1, 2] = inf; 1"),
    ]


@pytest.mark.parametrize("target", ["c", "cuda-sim"])
def test_the_rules_keep_an_assert_beside_a_reduction(target):
    @T.prim_func
    def total(A: T.Buffer((5, 40)), B: T.Buffer((5,))):
        for i in range(5):
            B[i] = 0
            for k in range(40):
                assert not T.isnan(A[i, k]), "NaN"
                B[i] += A[i, k]

    mod = lt.compile(total, target=target)
    mod(a := np.ones((5, 40), "float32"), b := np.empty(5, "float32"))
    assert b.tolist() == [40] * 5
    a[4, 39] = np.nan
    with pytest.raises(lt.CheckError, match="NaN"):
        mod(a, b)
