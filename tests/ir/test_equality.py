import pytest

from looptir.ir import assert_structural_equal, make, structural_equal
from looptir.ir.errors import LooptirError
from looptir.ir.expr import Var
from looptir.script import from_source

TEXT = """
@T.prim_func
def main(A: T.Buffer((4, 4), "float32"), B: T.Buffer((4, 4), "float32"), C: T.Buffer(4)):
    S = T.alloc_buffer(4, scope="local")
    for i, k in T.grid(4, 4):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            pass
            with T.init():
                C[vi] = 0.0
            C[vi] = C[vi] + A[vi, vk] * B[vi, vk]
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("vk", "other"),
        ("A", "X"),
        ("main", "renamed"),
        ("pass", "T.reads(A[vi, vk], B[vi, vk])"),
        ("pass", 'T.func_attr({"global_symbol": "main", "tir.noalias": True})'),
    ],
)
def test_names_and_implied_declarations_do_not_count(old, new):
    assert structural_equal(from_source(TEXT), from_source(TEXT.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ('"sum"', '"total"', "a block's name"),
        ("0.0", "-0.0", "an expression"),
        ("* B", "/ B", "an expression"),
        ("* B", "* A", "which buffer"),
        ("A[vi, vk]", "A[vk, vi]", "which var"),
        ("[i, k]", "[k, i]", "which var"),
        ('"SR"', '"RR"', "a block's axes"),
        ('"local"', '"shared"', "the scope of S"),
        ("alloc_buffer(4", "alloc_buffer(5", "shape or strides of S"),
        ("pass", "T.reads(B, A)", "the order of reads"),
        ("pass", "T.where(i < 3)", "an expression"),
        ("pass", "C[vi] = 1", "an expression"),
        ("pass", 'T.block_attr({"a": 1})', "annotations"),
        ("pass", 'T.func_attr({"a": 1})', "attributes"),
    ],
)
def test_the_first_difference_is_named(old, new, difference):
    a, b = from_source(TEXT), from_source(TEXT.replace(old, new))
    assert not structural_equal(a, b) and not structural_equal(b, a)
    with pytest.raises(ValueError, match=difference) as caught:
        assert_structural_equal(a, b)
    assert isinstance(caught.value, LooptirError)


def test_free_variables_map_one_to_one_on_request():
    x, y = Var("x"), Var("y")
    assert not structural_equal(make.add(x, 1), make.add(y, 1))
    assert structural_equal(make.add(x, 1), make.add(y, 1), map_free_vars=True)
    assert not structural_equal(make.add(x, x), make.add(x, y), map_free_vars=True)
    assert not structural_equal(make.add(x, y), make.add(x, x), map_free_vars=True)
