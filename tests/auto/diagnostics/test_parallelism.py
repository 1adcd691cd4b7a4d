"""What `explain()` calls dependent nests, and the warning for too few threads."""

import warnings

import pytest

import looptir as lt
from looptir import ops, te
from looptir.script import tir as T
from tests.support.auto import fields

TARGETS = ["c", "cuda -arch=sm_90a"]


def scan(rows, n):
    @T.prim_func
    def scan(X: T.Buffer((rows, n)), Y: T.Buffer((rows, n + 1))):
        for i, k in T.grid(rows, n):
            Y[i, k + 1] = T.tanh(Y[i, k] + X[i, k])

    return scan


def running_sum(n):
    @T.prim_func
    def running_sum(X: T.Buffer((n,)), Y: T.Buffer((n,))):
        total = T.alloc_buffer((1,))
        total[0] = 0
        for k in range(n):
            total[0] = T.tanh(total[0] + X[k])
            Y[k] = total[0]

    return running_sum


def decay(n):
    @T.prim_func
    def decay(X: T.Buffer((n,)), Y: T.Buffer((1,))):
        for k in range(n):
            Y[0] = Y[0] * Y[0] + X[k]

    return decay


def toggles(n):
    @T.prim_func
    def toggles(X: T.Buffer((n,), "int32"), Y: T.Buffer((256,), "int32")):
        for k in range(n):
            Y[X[k]] = 1 - Y[X[k]]

    return toggles


DEPENDENT = {
    "a scan": [lambda n: scan(1, n), running_sum, decay],
    "a scatter": [toggles],
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind, make", [(k, f) for k, each in DEPENDENT.items() for f in each])
def test_a_dependent_nest_is_named_and_warned_of_if_it_is_long(kind, make, target):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert fields(lt.auto_schedule(make(100), target), "is")[-1].startswith(kind)
    with pytest.warns(lt.ParallelismWarning, match=f'"Y", {kind}.* one thread.*Instead') as seen:
        sch = lt.auto_schedule(make(1 << 20), target)
    assert [warning.filename for warning in seen] == [__file__]
    assert fields(sch, "warning") == [str(seen[0].message)]


def test_a_few_long_rows_are_too_few_for_a_gpu_only():
    with pytest.warns(lt.ParallelismWarning, match="only 8 threads"):
        lt.auto_schedule(scan(8, 1 << 20), TARGETS[1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lt.auto_schedule(scan(8, 1 << 20), "c")
        lt.auto_schedule(scan(1 << 16, 1 << 12), TARGETS[1])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(1, 1 << 24), (1 << 24, 2), (te.var("n"), te.var("m"))])
@pytest.mark.filterwarnings("error")
def test_long_reductions_are_shared_out(shape, target):
    x = ops.placeholder(shape)
    for result in (ops.sum(x), ops.max(x, 0), ops.softmax(x)):
        sch = lt.auto_schedule(ops.function([x], result), target)
        assert ("parallel(" if target == "c" else "blockIdx.x") in str(sch.trace)


@pytest.mark.filterwarnings("error")
def test_cpu_threads_share_symbolic_lengths_and_the_rows_of_a_thin_gemm():
    n = te.var("n")
    x, a, b = ops.placeholder((n,)), ops.placeholder((n, 64)), ops.placeholder((64, 64), name="b")
    for func in (ops.function([x], x + 1), ops.function([a, b], a @ b)):
        assert "omp parallel for if" in lt.compile(func, "c").get_source()


@pytest.mark.filterwarnings("error")
def test_a_nest_that_its_author_scheduled_gets_no_warning():
    sch = lt.Schedule(decay(1 << 20))
    sch.infer_blocks()
    sch.bind(sch.add_unit_loop(sch.get_loops("Y")[0]), "blockIdx.x")
    assert fields(lt.auto_schedule(sch, TARGETS[1]), "chosen") == ["left as it is"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("length", ["n", "n // 8", "T.min(L[0], n)"])
@pytest.mark.parametrize("line", ["A[i] += A[i - 1] * A[i - 1]", "A[L[i]] = 1 - A[L[i]]"])
def test_a_dependent_nest_of_unknown_length_is_warned_of(line, length, target):
    func = lt.script.from_source(f"""
@T.prim_func
def main(A: T.Buffer(("n",)), L: T.Buffer(("n",), "int32")):
    n = A.shape[0]
    for i in range(1, {length}):
        {line}
""")
    with pytest.warns(lt.ParallelismWarning, match="one thread"):
        lt.auto_schedule(func, target)
