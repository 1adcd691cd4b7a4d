"""The forms in which TVM prints a function, before and after it lowers it."""

import textwrap

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import looptir as lt
from looptir import te, tir
from looptir.script import from_source
from looptir.script import tir as T
from tests.support.backends import build
from tests.support.block_motion import numbers

A = numbers(2, 4)
FLAT = "X = T.Buffer((8,), data=A.data)\nY = T.decl_buffer((8,), data=B.data)\n"
TABLE = 'data = T.allocate_const([5, 6, 7], "float32", [3])\nTable = T.Buffer((3,), data=data)\n'


def parsed(body):
    head = "@T.prim_func\ndef f(A: T.Buffer((2, 4)), B: T.Buffer((2, 4))):\n"
    return from_source(head + textwrap.indent(FLAT + body, "    "))


def each(value, before=""):
    return f"{before}for i in range(8):\n    Y[i] = {value}"


a, i = A.ravel(), np.arange(8)
FORMS = {
    "Y[0:8] = X[T.Ramp(7, -1, 8)] * T.Broadcast(X[1], 8)": a[::-1] * a[1],
    "Y[0:8:2] = X[0:4]\nY[1:9:2] = -X[4:8]": np.c_[a[:4], -a[4:]],
    "Y[0:8] = X[0:8]\nY[1:8] = Y[0:7] + 1.0": np.r_[a[0], a[:7] + 1],
    "B[0, 0:4] = T.max(A[1, 0:4], 0)\nB[1, 0:4] = T.Cast('float32x4', T.Ramp(0, 2, 4))": [
        np.maximum(A[1], 0),
        2 * i[:4],
    ],
    "Y[0:8] = X[0:8]\nold: T.float32x4 = Y[0:4]\nY[0:4] = Y[4:8]\nY[4:8] = old": A[::-1],
    "Y[0:8] = T.Shuffle([X[0:4], X[4:8]], [7, 0, 1, 2, 3, 4, 5, 6])": np.roll(a, 1),
    "V = T.decl_buffer((2,), 'float32x4', data=A.data)\nY[0:4] = V[1]\nY[4:8] = V[0]": A[::-1],
    "with T.allocate([2], 'float32x4', 'local') as held:\n"
    "    V = T.Buffer((8,), data=held, scope='local')\n    V[0:8] = X[0:8]\n    Y[0:8] = V[0:8]": a,
    "Z = T.Buffer((4, 2), data=A.data, strides=(1, 4), elem_offset=A.elem_offset)\n"
    + each("Z[i // 2, i % 2]"): A.T,
    each("Table[i % 3]", TABLE): 5 + i % 3,
    each("T.Let(x * x, where={x: X[i] + 1.0})", "x = T.float32()\n"): (a + 1) ** 2,
    each("T.Select(T.GE(i, 4), T.Div(T.Sub(2, i), 2), T.Mod(T.Mul(i, -1), 3))"): np.where(
        i >= 4, np.trunc((2 - i) / 2), np.fmod(-i, 3)
    ),
    each("T.call_pure_extern('float32', 'fmaxf', T.sqrt(X[i] * 0 - 1), X[i])"): a,
    each("T.call_pure_extern('fmodf', X[i], T.float32(3), dtype='float32')"): np.fmod(a, 3),
    "index = T.env_thread('threadIdx.x')\nwith T.launch_thread(index, 8):\n"
    "    T.attr(0, 'pragma_unroll_explicit', 1)\n    Y[index] = X[7 - index]": a[::-1],
    "for k in range(2):\n    for X in range(4):\n        B[k, X] = X\nY[0] = X[0]": np.r_[
        a[0], i[1:] % 4
    ],
}


@pytest.mark.parametrize("body", FORMS, ids=map(str, range(len(FORMS))))
def test_forms(body):
    func = parsed(body)
    lt.ir.assert_structural_equal(from_source(func.script()), func)
    for run in (lambda *arrays: lt.interpret(func, *arrays), lt.build(func, "c")):
        run(A, b := np.full_like(A, np.nan))
        assert_array_equal(b.ravel(), np.ravel(FORMS[body]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("Y[0:4] = X[0:2]", "mixes vectors of 2 and 4 lanes"),
        ("Z = T.Buffer((8,), 'int32', data=A.data)", "holds float32, not int32"),
        (TABLE + "Table[0] = 1", "holds constants"),
        ("data = T.allocate_const([1, 2], 'int32', [3])", "but 2 values"),
        ("T.tvm_storage_sync('global')", "meet only between kernels"),
        ("T.tvm_thread_allreduce(1, X[0], True, Y[0], 0)", "needs a T.attr"),
        ("Y[0] = T.tvm_warp_shuffle(0, X[0], 1, 32, 32)", "under a thread loop"),
        ("x = T.float32()\nY[0] = x", "x has no value here"),
        ("T.tvm_fill_fragment(A.data, 16, 16, 16, 0, 0)", "a matched tile's .data"),
    ],
)
def test_mistakes(body, message):
    with pytest.raises(lt.ScriptError, match=message):
        parsed(body)


def test_a_table_beside_a_kernel_is_checked(target):
    body = "i = T.launch_thread('threadIdx.x', 8)\nY[i] = Table[T.Cast('int32', X[i])]"
    mod = build(parsed(TABLE + body), target)
    mod(A % 3, b := np.zeros_like(A))
    assert_array_equal(b, 5 + A % 3)
    with pytest.raises(lt.BoundsError):
        mod(A % 3 + 1, b)


def test_wmma_calls(target):
    @T.macro
    def load(fragment, tile, layout):
        kind = T.meta_var(T.type_annotation("float16"))
        pointer = T.meta_var(T.tvm_access_ptr(kind, tile.data, tile.elem_offset, 256, 1))
        index = T.meta_var(fragment.elem_offset // 256)
        T.tvm_load_matrix_sync(fragment.data, 16, 16, 16, index, pointer, tile.strides[0], layout)

    @T.prim_func
    def func(X: T.Buffer((2, 16, 16), "float16"), C: T.Buffer((16, 16))):
        S = T.alloc_buffer((2, 16, 16), "float16", scope="shared")
        FA = T.alloc_buffer((16, 16), "float16", scope="wmma.matrix_a")
        FB = T.alloc_buffer((16, 16), "float16", scope="wmma.matrix_b")
        FC = T.alloc_buffer((16, 16), scope="wmma.accumulator")
        for _ in T.thread_binding(1, "blockIdx.x"):
            for t in T.thread_binding(32, "threadIdx.x"):
                S[t // 16, t % 16, 0:16] = X[t // 16, t % 16, 0:16]
            with T.block("tile"):
                SA = T.match_buffer(S[0, 0:16, 0:16], (16, 16), strides=("s0", "s1"))
                SB = T.match_buffer(S[1, 0:16, 0:16], (16, 16), strides=("s0", "s1"))
                T.tvm_fill_fragment(FC.data, 16, 16, 16, 0, T.float32(0))
                load(FA, SA, "row_major")
                load(FB, SB, "col_major")
                T.tvm_mma_sync(FC.data, 0, FA.data, 0, FB.data, 0, FC.data, 0)
                T.tvm_store_matrix_sync(FC.data, 16, 16, 16, 0, C.access_ptr("w"), 16, "row_major")

    x, mod = numbers(2, 16, 16, dtype="float16"), build(func, target)
    mod(x, c := np.zeros((16, 16), "float32"))
    assert_array_equal(c, x[0] @ x[1].T)
    assert "mma" in mod.get_source()


@T.prim_func
def scaled(a: T.handle, b: T.handle, factor: T.int32):
    n, start = T.int32(is_size_var=True), T.SizeVar("start", "int64")
    X = T.match_buffer(a, (n,), "int32", elem_offset=start)
    Y = T.match_buffer(b, (n,), "int32")
    for k in range(n):
        Y[k] = X[k] * factor


def test_specialize_and_attributes():
    func = scaled.specialize({scaled.params[0]: lt.tir.decl_buffer((5,)), scaled.params[2]: 3})
    assert [buffer.shape for buffer in func.params] == [(5,), (5,)]
    func = func.with_attr({"global_symbol": "triple", "note": 1})
    assert (func.attrs["note"], "note" in func.attrs, func.attrs.get("other")) == (1, True, None)
    lt.build(func, "c")((x := numbers(9, dtype="int32"))[2:7], y := np.zeros(5, "int32"))
    assert_array_equal(y, 3 * x[2:7])
    with pytest.raises(lt.ArgumentError, match="given as both"):
        scaled.specialize({scaled.params[0]: (5,), scaled.params[1]: (6,)})


def test_tensor_expressions():
    n, x = tir.SizeVar("n", "int32"), tir.Var("x", "float32")
    X = te.placeholder((n, 4))

    def formula(k):
        ((var, value),) = {x: X[te.indexdiv(k, 4)][te.indexmod(k, 4)]}.items()
        return tir.Let(var, value, x * te.div(-k, 2))

    with te.tag_scope("injective"):
        Y = te.compute((n * 4,), formula, attrs={"note": 1})
    lt.interpret(te.create_prim_func([X, Y]), A, y := np.zeros(8, "float32"))
    assert_array_equal(y, a * np.trunc(-i / 2))


@T.prim_func
def listing_its_output(X: T.Buffer((4, 5)), W: T.Buffer((5,)), Y: T.Buffer((4,))):
    for row, k in T.grid(4, 5):
        with T.block("dot"):
            vi, vk = T.axis.remap("SR", [row, k])
            T.reads(Y[vi], X[vi, vk], W[vk])
            T.writes()
            with T.init():
                Y[vi] = 0
            Y[vi] += X[vi, vk] * W[vk]


def test_read_indices_count_a_declared_output_but_in_a_trace():
    sch, old, again = (lt.Schedule(from_source(listing_its_output.script())) for _ in range(3))
    sch.cache_read("dot", 1, "local")
    sch.reindex("dot", ("read", 2))
    assert [buffer.name for buffer in sch.func.body.allocs] == ["X_local", "W_reindex"]
    stored = 'sch.cache_read("dot", 0, "local")\nsch.reindex("dot", ("read", 1))'
    lt.Trace.from_python(stored).apply_to_schedule(old)
    lt.Trace.from_python(str(sch.trace)).apply_to_schedule(again)
    assert old.func.script() == again.func.script() == sch.func.script()
