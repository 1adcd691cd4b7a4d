import looptir as tvm
from looptir.script import from_source
from looptir.script import tir as T
from looptir.script import tirx as Tx


def test_later_and_earlier_spellings_mean_the_same():
    @tvm.script.ir_module
    class Module:
        @Tx.prim_func(s_tir=True)
        def main(C: Tx.Buffer(1, "e4m3_float8")):
            B = Tx.sblock_alloc_buffer(1, "e5m2_float8")
            with Tx.sblock("b"):
                Tx.sblock_attr({"a": 1})
                B[0] = C[0] + Tx.e4m3_float8(2)

    @T.prim_func
    def main(C: T.Buffer(1, "float8_e4m3fn")):
        B = T.alloc_buffer(1, "float8_e5m2")
        with T.block("b"):
            T.block_attr({"a": 1})
            B[0] = C[0] + 2

    tvm.ir.assert_structural_equal(Module["main"], main)
    assert Module.script(show_meta=True) == Module.script(show_meta=False) == Module.script()
    text = "from looptir.script import tirx as T\n" + main.script().replace("T.block", "T.sblock")
    tvm.ir.assert_structural_equal(from_source(text), main)


def test_each_spelling_is_the_member_that_it_stands_for():
    spellings = {
        "e4m3_float8": T.float8_e4m3fn,
        "e5m2_float8": T.float8_e5m2,
        "sblock": T.block,
        "sblock_alloc_buffer": T.alloc_buffer,
        "sblock_attr": T.block_attr,
        "fabs": T.abs,
        "nearbyint": T.round,
        "power": T.pow,
    }
    for name, member in spellings.items():
        assert getattr(T, name) is getattr(Tx, name) is member
