"""Grouped GEMMs: the operator, nests that are written by hand, and the two steps behind them."""

import numpy as np
import pytest

import looptir as lt
from looptir import ops, te
from looptir.script import tir as T

HOPPER, AMPERE = "cuda-sim -arch=sm_90a -sm_count=3", "cuda-sim -arch=sm_80"


def grouped(m, k, n, groups, dtype="float16", ends="int32", **options):
    x, w = ops.placeholder((m, k), dtype, "x"), ops.placeholder((groups, k, n), dtype, "w")
    at = ops.placeholder((groups,), ends, "ends")
    return ops.function([x, w, at], ops.grouped_matmul(x, w, at, **options))


def whole(*shape, dtype="float16"):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


def products(x, w, offsets, out):
    for g in range(len(w)):
        out[offsets[g] : offsets[g + 1]] = x[offsets[g] : offsets[g + 1]] @ w[g]
    return out


def check(mod, m, k, n, ends, dtype="float16"):
    x, w = whole(m, k, dtype=dtype), whole(len(ends), k, n, dtype=dtype)
    y = np.full((m, n), np.nan, dtype)
    mod(x, w, np.int32(ends), y)
    np.testing.assert_array_equal(y, products(x, w, [0, *ends], np.zeros_like(y)))


@pytest.mark.parametrize(
    ("where", "instruction"), [(HOPPER, "wgmma"), (AMPERE, "mma.sync"), ("c", "")]
)
def test_groups_of_any_length_and_wrong_ends(where, instruction):
    mod = lt.compile(grouped(210, 72, 72, 3), where)
    assert instruction in mod.get_source()
    for ends in ([0, 139, 205], [70, 70, 210], [0, 0, 0]):
        check(mod, 210, 72, 72, ends)
    for ends in ([90, 20, 210], [-1, 5, 6], [5, 6, 2**31 - 1]):
        with pytest.raises(lt.LooptirError, match="never go backwards"):
            check(mod, 210, 72, 72, ends)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [40, 6000])
def test_on_a_gpu(m):
    torch = pytest.importorskip("torch")
    ends = np.sort(np.random.default_rng(0).integers(0, m, 9)).astype("int32")
    x, w, y = whole(m, 192), whole(9, 192, 1000), np.full((m, 1000), np.nan, "float16")
    arrays = [torch.from_numpy(a).cuda() for a in (x, w, ends, y)]
    lt.compile(grouped(m, 192, 1000, 9), "cuda")(*arrays)
    expected = products(np.float32(x), np.float32(w), [0, *ends], np.zeros_like(y))
    np.testing.assert_array_equal(arrays[-1].cpu().numpy(), expected)


def test_the_number_of_rows_may_vary():
    mod = lt.compile(grouped(te.var("m"), 64, 64, 2), HOPPER)
    assert "wgmma" in mod.get_source()
    check(mod, 150, 64, 64, [9, 150])
    check(mod, 3, 64, 64, [0, 2])


def test_hopper_stores_no_tile_of_weights_or_results():
    report = lt.compile(grouped(4096, 512, 512, 8), "cuda-sim -arch=sm_90a").report()
    assert "boxes of 1×64×64" in str(report)
    assert "error_word" not in str(report).partition("_rows_kernel")[2]
    assert "float16[" not in str(report) and "float32[" not in str(report)


def test_shapes_are_checked():
    x, w = ops.placeholder((8, 4)), ops.placeholder((2, 4, 3))
    with pytest.raises(lt.LooptirError, match="each of the 2 groups"):
        ops.grouped_matmul(x, w, ops.placeholder((3,), "int32"))
    with pytest.raises(lt.LooptirError, match=r"\(groups, k, n\)"):
        ops.grouped_matmul(x, x, ops.placeholder((2,), "int32"))


HEAD = """
@T.prim_func
def f(X: T.Buffer((40, 32), "float16"), W: T.Buffer((3, 32, 64), "float16"),
      At: T.Buffer((4,), "int32", sorted=True), Y: T.Buffer((40, 64))):
    for g in range(3):
"""
TERM = 'T.Cast("float32", X[r, k]) * T.Cast("float32", W[g, k, j])'
ROWS = "for r in range(At[g], At[g + 1]):"
FORMS = {
    "own loops": f"""{ROWS}
        for c in range(64):
            Y[r, c] = 0.0
        for k, j in T.grid(32, 64):
            Y[r, j] += {TERM}""",
    "counted": f"""for i, j, k in T.grid(At[g + 1] - At[g], 64, 32):
        r = At[g] + i
        if k == 0:
            Y[r, j] = 1.0
        Y[r, j] += {TERM}""",
    "block": f"""{ROWS}
        for b, c in T.grid(64, 32):
            with T.block("Y"):
                j, k = T.axis.remap("SR", [b, c])
                with T.init():
                    Y[r, j] = 0.0
                Y[r, j] += {TERM}""",
    "epilogue": f"""{ROWS}
        for j in range(64):
            s = T.alloc_buffer((1,))
            s[0] = 0.0
            for k in range(32):
                s[0] += {TERM}
            Y[r, j] = T.max(s[0] + W[g, 0, j], 0.0) * X[r, 1]""",
    "gathered rows, and no start": f"""for j in range(64):
        {ROWS}
            for k in range(32):
                Y[r, j] += {TERM.replace("X[r", "X[At[3] - r")}""",
}


def script(body, head=HEAD):
    return lt.script.from_source(head + "".join(f"        {x}\n" for x in body.splitlines()))


def run(call):
    y = whole(40, 64, dtype="float32")
    call(whole(40, 32), whole(3, 32, 64), np.int32([2, 21, 21, 37]), y)
    return y


@pytest.mark.parametrize("form", FORMS)
def test_nests_by_hand_reach_tensor_cores(form):
    func = script(FORMS[form])
    mod = lt.compile(func, HOPPER)
    assert ("mma" if "gathered" in form else "wgmma") in mod.get_source()
    np.testing.assert_array_equal(run(mod), run(lt.build(func, "c")))


def test_the_steps_replay():
    func = script(FORMS["block"])
    sch = lt.Schedule(func)
    tile, *_ = sch.get_loops(sch.pad_ragged("Y", 8))
    sch.reverse_compute_at("Y_rows", tile)
    sch.hoist_condition(tile)
    again = lt.Schedule(func)
    sch.trace.apply_to_schedule(again)
    assert again.func.script() == sch.func.script()
    stored = lt.script.from_source(sch.func.script())
    np.testing.assert_array_equal(run(lt.build(stored, "c")), run(lt.build(func, "c")))


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        (", sorted=True", "", "may go backwards"),
        ("At[g + 1]", "At[3]", "does not start where"),
        ("X[r, k]", "Y[r, k]", "not one sum"),
        ("Y[r, j] = 0.0", "Y[r, 0] = 0.0", "same elements"),
    ],
)
def test_pad_ragged_refuses(old, new, why):
    sch = lt.Schedule(script(FORMS["block"].replace(old, new), HEAD.replace(old, new)))
    with pytest.raises(lt.ScheduleError, match=why):
        sch.pad_ragged("Y", 8)


def test_a_temporary_that_later_iterations_read_is_not_skipped():
    @T.prim_func
    def running(A: T.Buffer((4,)), B: T.Buffer((4,))):
        total = T.alloc_buffer((1,))
        for i in range(4):
            with T.block("B"):
                if i == 0:
                    total[0] = 0.0
                total[0] += A[i]
                if A[i] > 0:
                    B[i] = total[0]

    sch = lt.Schedule(running)
    with pytest.raises(lt.ScheduleError, match="no condition"):
        sch.hoist_condition(sch.get_loops("B")[0])


def test_symbolic_rows_and_ragged_columns_copy_no_weights():
    x, w = (ops.placeholder(shape, "bfloat16") for shape in [(te.var("n"), 512), (8, 512, 712)])
    ends, target = ops.placeholder((8,), "int32"), "cuda -arch=sm_90a"
    sch = lt.auto_schedule(ops.function([x, w, ends], ops.grouped_matmul(x, w, ends)), target)
    assert all(
        buffer.dtype.is_integer for buffer in lt.lower(sch, target).programs["main"].workspace
    )
