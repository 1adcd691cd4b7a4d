"""Facts about data: what steps conclude from them, what they do not, and who checks them."""

import numpy as np
import pytest

import looptir as lt
from looptir.ir.analysis.independence import obstacle
from looptir.ir.stmt import For
from looptir.ir.visit import walk
from looptir.script import from_source

SCRIPT = """
@T.prim_func
def f(
    D: T.Buffer((6,), "int32", distinct=True),
    U: T.Buffer((6,), "uint32", distinct=True),
    R: T.Buffer((6, 4), "int64", distinct_rows=True),
    P: T.Buffer((6, 4), "int32", distinct=True),
    S: T.Buffer((7,), "int32", sorted=True),
    N: T.Buffer((7,), "int32"),
    A: T.Buffer((400,), "int32"),
    B: T.Buffer((100, 100), "int32"),
):
    for i in range(6):
        {}
            {}
"""
COLUMNS, SEGMENT = "for j in range(4):", "for j in range(S[i], S[i + 1]):"
# The inner loop, the statement, and the loops whose iterations are apart.
CASES = [
    (COLUMNS, "B[D[i], j] = i", "ij"),
    (COLUMNS, "B[U[i], j] = i", "ij"),
    (COLUMNS, "B[N[i], j] = i", "j"),
    (COLUMNS, "A[D[i] * 4 + j] = i", "ij"),
    (COLUMNS, "A[D[i] * 3 + j] = i", "j"),
    (COLUMNS, "B[D[i] // 4, D[i] % 4 * 4 + j] = i", "ij"),
    (COLUMNS, "B[D[i] // 4, j] = i", "j"),
    (COLUMNS, "B[D[i] + 1, j] = i", "j"),
    (COLUMNS, "if D[i] >= 0: B[D[i] + 1, j] = i", "ij"),
    (COLUMNS, "B[D[i // 2], j] = i", "j"),
    (COLUMNS, "B[D[i], j] = B[D[5 - i], j]", "j"),
    (COLUMNS, "B[i, R[i, j]] = j", "ij"),
    (COLUMNS, "A[R[i, j]] = i * 4 + j", "j"),
    (COLUMNS, "B[P[i, (N[i] + j) // 4], (N[i] + j) % 4] = i + j", "ij"),
    (COLUMNS, "B[i, N[i] + j] = j; N[i] = 3 - j", "i"),
    (COLUMNS, "if j < S[i + 1] - S[i]: A[S[i] + j] = i", "ij"),
    (COLUMNS, "if j <= S[i + 1] - S[i]: A[S[i] + j] = i", "j"),
    (COLUMNS, "A[S[i] + j] = i", "j"),
    (SEGMENT, "A[j] = i", "ij"),
    (SEGMENT, "A[j + 1] = A[j] + i", ""),
    (SEGMENT, "A[j - S[i]] = i", "j"),
    ("for j in range(N[i], N[i + 1]):", "A[j] = i", "j"),
    ("for j in range(S[i + 1] - S[i]):", "A[(S[i] + j) * 2 + 1] = i", "ij"),
]


@pytest.mark.parametrize("loop, statement, apart", CASES)
def test_which_loops_are_apart(loop, statement, apart):
    func = from_source(SCRIPT.format(loop, statement))
    lt.ir.assert_structural_equal(func, from_source(func.script()))
    loops = (node for node in walk(func.body) if isinstance(node, For))
    free = "".join(each.var.name for each in loops if obstacle(func, each) is None)
    assert free == apart


def arguments():
    return {
        "D": np.int32([3, -1, 0, -1, 9, 4]),
        "U": np.arange(6, dtype="uint32"),
        "R": np.tile(np.arange(4), (6, 1)),
        "P": np.arange(24, dtype="int32").reshape(6, 4),
        "S": np.int32([0, 2, 2, 5, 6, 6, 9]),
        "N": np.zeros(7, "int32"),
        "A": np.zeros(400, "int32"),
        "B": np.zeros((100, 100), "int32"),
    }


@pytest.mark.parametrize("target", ["interpreter", "c", "cuda-sim", "stored"])
def test_a_broken_fact_refuses_the_call(target, tmp_path):
    func = from_source(SCRIPT.format(SEGMENT, "A[j] = i + 1"))
    if target == "stored":
        lt.build(func, "c").export(tmp_path / "f.ltm")
        call = lt.load(tmp_path / "f.ltm")
    elif target == "interpreter":
        call = lambda *args: lt.interpret(func, *args)  # noqa: E731
    else:
        call = lt.compile(func, target)
    call(*(given := arguments()).values())
    assert given["A"][:10].tolist() == [1, 1, 3, 3, 3, 4, 6, 6, 6, 0]
    for name, place, value, message in [
        ("D", 2, 9, "D.* distinct=True, but holds 9 more than once"),
        ("R", (4, 0), 3, r"holds 3 more than once in row \[4\]"),
        ("P", (5, 0), 0, "holds 0 more than once"),
        ("S", 4, 4, r"sorted=True, but falls from 5 to 4 at \[4\]"),
    ]:
        (given := arguments())[name][place] = value
        with pytest.raises(lt.ArgumentError, match=message):
            call(*given.values())
        assert not given["A"].any()
    if target == "cuda-sim":
        assert "in S of f, no value is less than" in repr(call.report())


def test_only_an_unwritten_parameter_has_facts():
    with pytest.raises(lt.ScriptError, match="only a parameter that is never written"):
        from_source(SCRIPT.format(COLUMNS, "D[i] = j"))
    with pytest.raises(lt.ScriptError, match="array of integers"):
        from_source("@T.prim_func\ndef f(A: T.Buffer((4,), sorted=True)): pass")
    sch = lt.Schedule(from_source(SCRIPT.format(COLUMNS, "B[D[i], j] = i")))
    sch.infer_blocks()
    with pytest.raises(lt.ScheduleError, match="might not hold"):
        sch.transform_layout("B", "D", lambda i: (i // 4, i % 4), pad_value=0)
