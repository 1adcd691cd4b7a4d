"""A mistake is a ScriptError that shows its line and underlines its cause."""

import inspect
import textwrap

import pytest

from looptir.ir.errors import ScriptError
from looptir.script import from_source
from looptir.script import tir as T

HEADER = "@T.prim_func\ndef f(A: T.Buffer((4, 4)), C: T.Buffer(4)):\n  for i in range(4):\n"
BLOCK = "with T.block('b'):\n  vi = T.axis.spatial(4, i)\n  "


def underlined(error):
    *_, line, carets = str(error).split("\n")
    return line[carets.index("^") : len(carets)]


@pytest.mark.parametrize(
    ("body", "message", "culprit"),
    [
        ("C[i] = A[i]", "A has 2 dimension", "A[i]"),
        ("C[i, i] = 0", "C has 1 dimension", "C[i, i]"),
        ("C[i * 0.5] = 0", "an index must be an integer", "C[i * 0.5]"),
        ("C[0] = C[0:2]", "one element", "C[0] = C[0:2]"),
        ("C[i] = A", "index it", "C[i] = A"),
        ("C[i] = len('é') + j", "`j` is not defined", "j"),
        ("C[i] = T.sqr(i)", "did you mean sqrt", "T.sqr"),
        ("C[i] = i / 2", "write `//`", "i / 2"),
        ("C[i] = T.int8(300)", "not a value of int8", "T.int8(300)"),
        ("C[i] = T.Cast('half', i)", "unknown dtype", "T.Cast('half', i)"),
        ("C[i] = 1 // 0", "ZeroDivisionError", "1 // 0"),
        ("C[i] = $", "bad syntax", "$"),
        ("C[i + 1] = 0", "outside the buffer", "C[i + 1] = 0"),
        ("C[i] + 1", "not used", "C[i] + 1"),
        ("while i: pass", "would never end", "while i: pass"),
        ("for j in [1]: pass", "a loop runs over", "[1]"),
        ("for j in range(0, 4, i): pass", "step must be a constant", "range(0, 4, i)"),
        ("for j, k in T.grid(4): pass", "2 name", "for j, k in T.grid(4): pass"),
        ("for j in T.thread_binding(4, 'x'): pass", "threadIdx.x", "T.thread_binding(4, 'x')"),
        ("s = 0\nfor j in range(4):\n  s += A[i, j]", "to accumulate", "s += A[i, j]"),
        ("s = C[i]\nif i < 2:\n  s = 1", "cannot be updated", "s = 1"),
        ("if i < 2:\n  s = C[i]\nC[i] = s", "`s` is not defined", "s"),
        ("n = T.int32()\nC[i] = n", "n has no value", "C[i] = n"),
        ("T.where(i < 2)", "directly in", "T.where(i < 2)"),
        ("T.block('b')", "belongs in `with", "T.block('b')"),
        ("T.call_extern('int32', 'f(); g')", "a C name", "T.call_extern"),
        ("x = T.call_extern('void', 'f')", "has no result", "x = T.call_extern"),
        ("T.evaluate(C.access_ptr('x'))", "an access mask", "C.access_ptr"),
        ("C[i] = C.vload([0], 'int8x4')", "is like", "C.vload"),
        ("C[i] = T.ptx('float32', 'abs.f32 %0, %2;', C[i])", "names %2", "T.ptx"),
        ("V = T.match_buffer(A[i, 0:2], 3)", "the region's is 2", "V = T.match"),
        ("V = T.match_buffer(A[0:2, 0:2], 2)", "leading dimensions", "V = T.match"),
        ("V = T.match_buffer(C[0:2], 2, 'int8')", "holds float32", "V = T.match"),
        (BLOCK + "B = T.alloc_buffer(i + 1)", "changes as the function runs", "B = T.alloc"),
        (BLOCK + "B = T.alloc_buffer(4, scope='fast')", "unknown scope", "B = T.alloc"),
        (BLOCK + "vj = T.axis.spatial(i + 1, 0)", "one iteration to the next", "vj = T.axis"),
        (BLOCK + "vj = T.axis.remap('S', [i + 1])", "takes loop variables", "vj = T.axis"),
        (BLOCK + "T.reads(C[vi])\n  C[vi] = A[vi, 0]", "reads A, but T.reads", "T.reads(C"),
        (BLOCK + "T.writes(A)\n  C[vi] = 0", "writes C, but T.writes", "T.writes(A)"),
        (BLOCK + "T.reads(A[vi, 0])\n  C[vi] = A[vi, 1]", "leaves it out", "C[vi] = A[vi, 1]"),
        (BLOCK + "C[0] += A[vi, 0]", "declared spatial", "with T.block('b'):"),
        (BLOCK + "x = C[vi]\n  T.where(x > 0)", "read from memory", "T.where(x > 0)"),
    ],
)
def test_mistakes_in_a_body(body, message, culprit):
    with pytest.raises(ScriptError, match=message) as caught:
        from_source(HEADER + textwrap.indent(body, "    "))
    assert underlined(caught.value).startswith(culprit)


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("(A)", "annotate parameter A"),
        ("(a: T.handle)", "never matched"),
        ("(A: T.Buffer(-1))", "cannot be negative"),
        ("(A: T.Buffer(4, stride=1))", "no option `stride`"),
        ("(A: T.Buffer(4), A: T.Buffer(4))", "already has the name"),
        ("(n: T.int32 = 3)", "no defaults"),
        ("() -> T.int32", "returns nothing"),
    ],
)
def test_mistakes_in_a_signature(signature, message):
    with pytest.raises(ScriptError, match=f"(?s){message}.*line 2"):
        from_source(f"@T.prim_func\ndef f{signature}:\n  pass")


def test_a_helper_s_exception_is_shown_at_its_call():
    def helper(i):
        raise KeyError("missing")

    line = inspect.currentframe().f_lineno + 5
    with pytest.raises(ScriptError, match="KeyError") as caught:

        @T.prim_func
        def func(C: T.Buffer(4)):
            C[0] = 1 + helper(2)

    assert f'File "{__file__}", line {line}' in str(caught.value)
    assert underlined(caught.value) == "helper(2)"
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_helper_cannot_branch_store_or_keep_a_variable():
    kept = []

    def store(buffer, i):
        buffer[i] = 0

    helpers = {
        "Python cannot branch": lambda buffer, i: 1 if i > 1 else 0,
        "T.macro": store,
        "i has no value here": lambda buffer, i: kept.append(i) or kept[0],
    }
    text = HEADER + "    C[i] = helper(C, i)\n  C[0] = helper(C, 0)"
    for message, helper in helpers.items():
        with pytest.raises(ScriptError, match=message):
            from_source(text, {"helper": helper})


def test_statement_forms_do_not_run_in_plain_python():
    with pytest.raises(ScriptError, match="works only in"):
        list(T.grid(2, 2))
