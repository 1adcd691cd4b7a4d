import pytest

from looptir.ir import IRModule, assert_structural_equal, make
from looptir.ir.dtype import BFLOAT16, E4M3, FLOAT16, FLOAT32, INT32
from looptir.ir.expr import Address, Buffer, Call, Const, Var
from looptir.ir.lowered.helper import Helper
from looptir.ir.scalar import decoder
from looptir.ir.stmt import Comment, Declare, Invoke, Store, seq
from looptir.ir.threads.lockstep import as_written
from looptir.script import from_source
from tests.support.random_ir import random_function

SCRIPT = """\
@T.prim_func
def main(A_handle: T.handle, B: T.Buffer((8, 8), "float16"), C: T.Buffer((8,), "float32")):
    n = T.int32()
    A = T.match_buffer(A_handle, (n,), "float32")
    S = T.alloc_buffer((8, 64), "float16", scope="shared", layout=T.swizzle(128))
    for i, k in T.grid(8, 8):
        with T.block("C"):
            vi, vk = T.axis.remap("SR", [i, k])
            T.where(i < n)
            T.reads(B[0:8, 0:8], A[0:n])
            T.block_attr({"tensorize": "dot"})
            with T.init():
                C[vi] = 0.0
            C[vi] = C[vi] + A[vi] * T.Cast("float32", B[vi, vk])
    for t in T.thread_binding(8, thread="threadIdx.x", annotations={"stages": [0, 1]}):
        x: T.int32 = t - (t // 2 - 1)
        if x < 2:
            S[t, x] = 0.1
        elif not x == 3:
            S[t, x] = T.float16("-inf")"""


def unchecked(text):
    """Random programs index out of bounds."""
    text = text.replace("@T.prim_func(name=", "@T.prim_func(check_well_formed=False, name=")
    return from_source(text.replace("@T.prim_func\n", "@T.prim_func(check_well_formed=False)\n"))


def test_a_script_prints_as_it_was_written():
    assert from_source(SCRIPT).script() == SCRIPT


@pytest.mark.parametrize("batch", range(4))
def test_random_functions_parse_back(batch):
    for seed in range(batch * 60, batch * 60 + 60):
        func = as_written(random_function(seed))
        again = unchecked(func.script())
        assert_structural_equal(func, again)
        assert again.script() == func.script()


def test_a_module_keeps_any_names():
    module = IRModule(
        {name: as_written(random_function(len(name))) for name in ("main", "a.b", "T", "a_b")}
    )
    again = unchecked(module.script())
    assert list(again) == list(module)
    assert_structural_equal(module, again)
    assert len(from_source(IRModule().script())) == 0


@pytest.mark.parametrize("dtype", [E4M3, FLOAT16, BFLOAT16])
def test_short_literals_are_exact(dtype):
    for bits in range(0, 1 << dtype.bits, 1 if dtype.bits == 8 else 61):
        value = decoder(dtype)(bits)
        number = str(Const(value, dtype)).partition("(")[2].strip('")')
        assert make.const(float(number), dtype) == Const(value, dtype)


def test_parentheses_only_where_needed():
    a, b, c = Var("a"), Var("b"), Var("c")
    assert str(make.sub(make.sub(a, b), c)) == "a - b - c"
    assert str(make.sub(a, make.sub(b, c))) == "a - (b - c)"
    assert str(make.mul(make.negate(make.add(a, -1)), c)) == "-(a + -1) * c"
    assert str(make.equal(make.less(a, b), make.less(b, c))) == "(a < b) == (b < c)"
    assert str(make.add(a, Var("a"))) == "a + a_1"


def test_lowered_statements_print():
    registers = Buffer("acc", (Const(4),), FLOAT32, "local")
    lane = Call("threadIdx.x", (), INT32)
    body = [
        Comment("clear"),
        Store(registers, (lane,), Const(0.0, FLOAT32)),
        Invoke(Helper("flush", ""), (Address(registers, (Const(0),)),), (2,)),
    ]
    assert str(Declare(registers, seq(body))).splitlines() == [
        'acc = T.declare((4,), "float32", scope="local")',
        "# clear",
        "acc[threadIdx.x] = 0.0",
        "flush[2](T.address_of(acc[0]))",
    ]
