"""A fragment is reduced in registers: each thread joins its own elements, and lanes shuffle."""

import pytest

import looptir as lt
from looptir.ir import stmt
from tests.lowering.passes import HOPPER, around, buffer, calls, nodes
from tests.support.fragments import ROWS, agrees_with_the_interpreter, on_tile

CENTRED = """
for i, j in T.grid(16, 16):
    if j == 0: r[i] = -9.0
    r[i] = T.max(r[i], X[i, j])
for i, j in T.grid(16, 16): C[i, j] = X[i, j] - r[i]
"""
RUNNING_SUM = """
for i in range(16): r[i] = D[i]
for step in range(3):
    for i in range(16): s[i] = 0.0
    for i, j in T.grid(16, 16): s[i] += X[i, j]
    for i in range(16): r[i] = {}
for i in range(16): D[i] = r[i]
"""


def test_the_four_lanes_of_a_row_each_hold_its_result_after_two_shuffles(target):
    _, after = around("reduce_fragments", on_tile(CENTRED))
    assert buffer(after, "r").layout == ROWS
    assert [shuffle.args[-1] for shuffle in nodes(after, stmt.Invoke)] == [1, 2]
    agrees_with_the_interpreter(on_tile(CENTRED), target)


@pytest.mark.parametrize(
    ("update", "in_loop"), [("r[i] * 2 + s[i]", 0), ("r[i] + s[i] + 1", 2), ("r[i] * s[i]", 2)]
)
def test_under_fast_math_a_sum_that_is_only_scaled_and_added_is_joined_once(
    target, update, in_loop
):
    func = on_tile(RUNNING_SUM.format(update), fast_math=True)
    _, after = around("reduce_fragments", func)
    [loop] = [loop for loop in nodes(after, stmt.For) if loop.var.name == "step"]
    assert (len(calls(loop)), len(calls(after))) == (in_loop, 2)
    agrees_with_the_interpreter(func, target)


def test_guards_names_groups_and_columns(target):
    body = """
    for i, j in T.grid(13, 16):
        bias = A[i, 0]
        if j == 0: D[i] = bias
        if j <= i and bias > -2: D[i] += X[i, j] * bias
    for i, g, j in T.grid(16, 2, 8): C[i, g] = T.min(C[i, g], X[i, g * 8 + j])
    for i, j in T.grid(16, 4): C[5, j] -= X[i, j]
    for i, j in T.grid(16, 16): C[i, 9] += X[i // 2, j] * A[i, j]
    t[()] = 0.0
    for i, j in T.grid(16, 16): t[()] += X[i, j]
    C[0, 15] = t[()]
    """
    agrees_with_the_interpreter(on_tile(body), target)


def test_warps_merge_their_results_into_memory_in_turn(target):
    body = """
    for i, j in T.grid(64, 16): D[j] += X[i, j]
    for i, j in T.grid(32, 16): C[i, 0] = T.max(C[i, 0], X[i, j])
    """
    agrees_with_the_interpreter(on_tile(body, warps=4), target)


GRID = "for i, j in T.grid(16, 16):\n    "
REFUSED = {
    "a condition on the result so far": (GRID + "if D[i] < 3: D[i] += X[i, j]", "reduces over"),
    "a name for it": (GRID + "x = D[i]\n    D[i] += T.min(x, X[i, j])", "reduces over"),
    "a tuple": (GRID + "D[i] += X[i, j]\n    C[i, 0] += X[i, j]", "a nest of its own"),
    "a late init": (GRID + "if j == 3: D[i] = 0.0\n    D[i] += X[i, j]", "at its first term"),
    "rows that meet": ("for j, i in T.grid(16, 16): D[i // 2] += X[i, j]", "into one result"),
    "one holder's copy": (GRID + "r[i] = X[i, j]\nfor i in range(16): D[i] = r[i]", "only the one"),
    "a local": ("for i in range(1): t[()] = X[5, 3]\nD[0] = t[()]", "outlives"),
    "replicas that race": (
        "for i in range(16):\n    r[i] = D[i]\n    D[i] = 0.0\nfor i in range(16): C[i, 0] = r[i]",
        "while one writes it",
    ),
}


@pytest.mark.parametrize(("body", "why"), REFUSED.values(), ids=REFUSED)
def test_what_would_be_wrong_is_refused(body, why):
    with pytest.raises(lt.BuildError, match=why):
        lt.lower(on_tile(body, rows=ROWS), HOPPER)


def test_with_lanes_bound_by_hand_every_replica_must_store(target):
    body = """
    for x in T.thread_binding(32, "threadIdx.x"):
        for h in range(2):
            if {}: r[h * 8 + x // 4] = D[h * 8 + x // 4]
    for i, j in T.grid(12, 16): C[i, j] = X[i, j] - r[i]
    """
    agrees_with_the_interpreter(on_tile(body.format("h * 8 + x // 4 < 12"), rows=ROWS), target)
    with pytest.raises(lt.BuildError, match="only some store it"):
        lt.lower(on_tile(body.format("x % 4 == 0"), rows=ROWS), HOPPER)
