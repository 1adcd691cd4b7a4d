"""An index that only the call can tell never takes an access outside its buffer."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import looptir as lt
from looptir import ops, te
from looptir.script import from_source
from tests.support.auto import whole_numbers
from tests.support.backends import GPU_TARGETS
from tests.support.fake_gpu import Tensor

TARGETS = pytest.mark.parametrize("target", ["c", *GPU_TARGETS])
HEAD = """
@T.prim_func
def f(I: T.Buffer((4,), "{dtype}"), X: T.Buffer((8,)), Y: T.Buffer((8,)), p: T.int32):
"""
# A body, and the buffer that the index 8 leaves.
BODIES = {
    "scatter": ("for i in range(4): Y[I[i]] = X[i]", "Y"),
    "accumulate": ("for i in range(4): Y[I[i]] += X[i]", "Y"),
    "gather": ("for i in range(4): Y[i] = X[I[i]]", "X"),
    "named": ("for i in range(4):\n        j = I[i]\n        Y[i] = X[j]", "X"),
    "in a name": ("for i in range(4):\n        x = X[I[i]]\n        Y[i] = x", "X"),
    "in a condition": ("for i in range(4):\n        if X[I[i]] > 2: Y[i] = 1", "X"),
    "in a choice": ("for i in range(4): Y[i] = T.if_then_else(i > 1, X[I[i]], 0.0)", "X"),
    "twice removed": ("for i in range(4): Y[i] = X[T.int32(X[I[i]])]", "X"),
    "from a float": ("for i in range(4): Y[T.int32(T.float32(I[i]))] = 1", "Y"),
    "a loop's extent": ("for k in range(I[3] + 1): Y[k] = 1", "Y"),
    "a guard": ("for k in range(16):\n        if k <= I[3]: Y[k] = 1", "Y"),
    "a scalar": ("for i in range(4): Y[p - i] = X[i]", "Y"),
    "scratch": (
        "S = T.alloc_buffer((8,))\n    for i in range(8): S[i] = X[i]\n"
        "    for i in range(4): Y[i] = S[I[i]]",
        "[SX]",  # The rules may inline it.
    ),
}


def fenced(values):
    """The values in the middle of more memory, which must stay as it is."""
    memory = np.full(values.size + 128, -7, values.dtype)
    memory[64:-64] = values.ravel()
    return memory, memory[64:-64].reshape(values.shape)


@TARGETS
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", BODIES)
def test_each_way_that_data_steers_an_access(name, target):
    body, culprit = BODIES[name]
    func = from_source(HEAD.format(dtype="int32") + f"    {body}")
    mod, x = lt.compile(func, target), np.arange(8, dtype="float32")
    good, expected = np.array([5, 0, 3, 7], "int32"), np.zeros(8, "float32")
    lt.interpret(func, good, x, expected, 7)
    memory, y = fenced(np.zeros(8, "float32"))
    with pytest.raises(lt.BoundsError, match=f"index 8 is out of bounds for .*{culprit}"):
        mod(np.array([5, 0, 3, 8], "int32"), x, y, 8)
    assert_array_equal(np.r_[memory[:64], memory[-64:]], -7)
    y[:] = 0
    mod(good, x, y, 7)
    assert_array_equal(y, expected)


@pytest.mark.parametrize(
    "dtype, index, shown",
    [
        ("int8", -1, "index -1"),
        ("uint8", 255, "index 255"),
        ("uint32", 2**32 - 1, "index 4294967295"),
        ("int64", 2**32 + 1, "index 4294967297"),
        ("int64", -(2**63), "an index"),
        ("uint64", 2**63 + 1, "an index"),
    ],
)
def test_no_index_wraps_into_the_buffer(dtype, index, shown):
    mod = lt.build(from_source(HEAD.format(dtype=dtype) + f"    {BODIES['scatter'][0]}"), "c")
    y = np.zeros(8, "float32")
    with pytest.raises(lt.BoundsError, match=f"{shown} is out of bounds for axis 0 of Y"):
        mod(np.array([2, index, 3, 4], dtype), np.ones(8, "float32"), y, 0)
    assert_array_equal(y, [0, 0, 1, 1, 1, 0, 0, 0])


@pytest.mark.parametrize(
    "body",
    [
        "Y[i] = T.if_then_else(0 <= I[i] and I[i] < 8, X[I[i]], 1.0)",
        "Y[i] = T.if_then_else(I[i] < 0 or I[i] > 7 or X[I[i]] > 0, 1.0, 0.0)",
        "Y[i] = X[T.max(T.min(I[i], 7), 0)]",
        "Y[i] = X[I[i] % 8]",
    ],
)
def test_an_index_that_the_program_guards_is_no_error(body):
    mod = lt.build(from_source(HEAD.format(dtype="int32") + f"    for i in range(4): {body}"), "c")
    y = np.zeros(8, "float32")
    mod(np.array([-5, 99, 2**31 - 1, 3], "int32"), np.ones(8, "float32"), y, 0)
    assert_array_equal(y[:4], 1)
    assert "in_bounds" not in mod.get_source()


def embedding(rows, count=40, width=64):
    index, table = (
        te.placeholder((count,), "int64", "I"),
        te.placeholder((rows, width), name="table"),
    )
    return te.create_prim_func(
        [index, table, te.compute((count, width), lambda i, j: table[index[i], j])]
    )


@TARGETS
def test_a_lookup_keeps_its_vectors_and_an_empty_table_has_no_row(target):
    mod = lt.compile(embedding(te.var("n")), target)
    large = lt.lower(lt.auto_schedule(embedding(9, 8192), target), target).script()
    assert ("load_vector" if target == "c" else "copy_vector<16>") in large
    table, out = whole_numbers(9, 64, dtype="float32"), np.zeros((40, 64), "float32")
    index = np.arange(40) % 9
    mod(index, table, out)
    assert_array_equal(out, table[index])
    for rows in (8, 0):
        with pytest.raises(lt.BoundsError, match="axis 0 of table, whose extent is n"):
            mod(index, table[:rows], out)


@TARGETS
def test_sizes_that_the_function_does_not_relate(target):
    a = te.placeholder((te.var("m"),), name="A")
    mod = lt.compile(te.create_prim_func([a, te.compute((te.var("n"),), lambda i: a[i])]), target)
    x, y = np.arange(300, dtype="float32"), np.zeros(299, "float32")
    mod(x, y)
    assert_array_equal(y, x[:299])
    with pytest.raises(lt.BoundsError, match="index 298 is out of bounds for axis 0 of A"):
        mod(x[:298], y)


@TARGETS
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("index", ["I[i] % Y.shape[0]", "i % Y.shape[0]"])
def test_a_remainder_is_not_inside_an_empty_array(target, index):
    head = '@T.prim_func\ndef f(I: T.Buffer((4,), "int32"), Y: T.Buffer(("n",))):'
    mod = lt.compile(from_source(f"{head}\n    for i in range(4): Y[{index}] = 1"), target)
    memory, y = fenced(np.zeros(0, "float32"))
    with pytest.raises(lt.BoundsError, match="axis 0 of Y"):
        mod(np.arange(4, dtype="int32"), y)
    assert_array_equal(memory, -7)
    mod(np.arange(4, dtype="int32"), y := np.zeros(3, "float32"))
    assert_array_equal(y, 1)


@pytest.mark.filterwarnings("ignore::looptir.TensorCoreWarning")
def test_plain_symbolic_programs_get_no_check():
    m, n = te.var("m"), te.var("n")
    x, w = ops.placeholder((m, 64), "float16", "x"), ops.placeholder((n, 64), "float16", "w")
    image, kernel = ops.placeholder((2, 4, m, n), name="image"), ops.placeholder((8, 4, 3, 3))
    results = (ops.dense(x, w), ops.softmax(x), ops.transpose(x), ops.sum(x, axis=0))
    for result in (*results, ops.conv2d(image, kernel, padding=1)):
        sch = lt.auto_schedule(ops.function([x, w, image, kernel], result), "cuda-sim")
        assert "in_bounds" not in lt.lower(sch, "cuda-sim").script()


def test_a_check_survives_export(tmp_path):
    lt.compile(embedding(9), "c").export(tmp_path / "lookup.ltm")
    arrays = np.arange(40), np.zeros((9, 64), "float32"), np.zeros((40, 64), "float32")
    with pytest.raises(lt.BoundsError, match="axis 0 of table"):
        lt.load(tmp_path / "lookup.ltm")(*arrays)


def test_a_call_that_does_not_wait_is_reported_by_the_next_call_or_wait(gpu):
    mod = lt.compile(embedding(9), "cuda")
    gpu.expects(mod.program())
    arrays = np.arange(40), np.zeros((9, 64), "float32"), np.zeros((40, 64), "float32")
    for report in (lt.cuda(0).sync, lambda: mod(*map(Tensor, arrays))):
        mod(*map(Tensor, arrays))
        word = next(x for x in gpu.launches[-1].arguments if x.name == "error_word")
        ctypes.c_int64.from_address(word.address).value = 1 << 48 | 39
        with pytest.raises(lt.BoundsError, match="index 39 is out of bounds for axis 0 of table"):
            report()
    lt.cuda(0).sync()


@pytest.mark.gpu
def test_a_bad_index_in_a_graph_leaves_the_gpu_usable():
    torch = pytest.importorskip("torch")
    mod, graph = lt.compile(embedding(9), "cuda"), torch.cuda.CUDAGraph()
    index, table = torch.arange(40, device="cuda"), torch.randn(9, 64, device="cuda")
    out = table.new_zeros(40, 64)
    with torch.cuda.graph(graph):
        mod(index, table, out)
    graph.replay()
    with pytest.raises(lt.BoundsError, match="axis 0 of table"):
        lt.cuda(0).sync()
    index %= 9
    graph.replay()
    lt.cuda(0).sync()
    assert torch.equal(out, table[index])
