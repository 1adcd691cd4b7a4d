"""`rolling_buffer`."""

import pytest

from tests.support.block_motion import (
    check,
    nest,
    numbers,
    predicate,
    refused,
    schedule,
)

IMAGE = numbers(12, 11)


def blurs(count):
    """Each block adds two opposite corners of a 3×3 window of the one before."""
    shapes = [(12 - 2 * n, 11 - 2 * n) for n in range(count + 1)]
    stages = [nest("X0", {"i": 12, "j": 11}, "X0[vi, vj] = A[vi, vj] * 2.0")]
    for n, (height, width) in enumerate(shapes[1:]):
        body = f"X{n + 1}[vi, vj] = X{n}[vi, vj] + X{n}[vi + 2, vj + 2]"
        stages.append(nest(f"X{n + 1}", {"i": height, "j": width}, body))
    buffers = {f"X{n}": shape for n, shape in enumerate(shapes)}
    sch = schedule({"A": (12, 11), f"X{count}": buffers.pop(f"X{count}")}, buffers, *stages)
    expected = IMAGE * 2
    for _ in range(count):
        expected = expected[:-2, :-2] + expected[2:, 2:]
    return sch, expected


@pytest.mark.parametrize(("depth", "skips"), [(0, 1), (1, 2)])
def test_rolling_buffer_wraps_the_outermost_overlap(depth, skips):
    sch, expected = blurs(1)
    i, j = sch.get_loops("X1")
    (i0, i1), (j0, j1) = sch.split(i, [None, 4]), sch.split(j, [None, 2])
    sch.reorder(i0, j0, i1, j1)
    sch.compute_at("X0", [i0, j0][depth])
    sch.rolling_buffer("X0", 0)
    assert sch.func.body.allocs[0].shape == (6, 11)
    assert "i_0 < 1 or ax0 >= 2" in predicate(sch, "X0")
    assert predicate(sch, "X0").count(" or ") == skips
    check(sch, [IMAGE], expected)
    with refused(sch, "iteration i_0=. writes|both write"):
        sch.parallel(i0)


@pytest.mark.parametrize("order", [("X1", "X0"), ("X0", "X1")])
def test_rolling_buffers_in_a_chain(order):
    sch, expected = blurs(2)
    row = sch.get_loops("X2")[0]
    for name in ("X1", "X0"):
        sch.compute_at(name, row)
    for name in order:
        sch.rolling_buffer(name, 0)
    assert [buffer.shape[0] for buffer in sch.func.body.allocs] == [5, 3]
    check(sch, [IMAGE], expected)


def test_rolling_buffer_under_an_upscaling():
    doubled = nest("B", {"i": 12, "j": 11}, "B[vi, vj] = A[vi, vj] * 2.0")
    wider = nest("C", {"i": 20, "j": 11}, "C[vi, vj] = B[vi // 2, vj] + B[vi // 2 + 2, vj]")
    sch = schedule({"A": (12, 11), "C": (20, 11)}, {"B": (12, 11)}, doubled, wider)
    sch.compute_at("B", sch.split(sch.get_loops("C")[0], [None, 5])[0])
    sch.rolling_buffer("B", 0)
    assert sch.func.body.allocs[0].shape == (5, 11)
    check(sch, [IMAGE], (2 * IMAGE[:-2] + 2 * IMAGE[2:]).repeat(2, 0))


def test_rolling_buffer_refusals():
    sch, _ = blurs(1)
    with refused(sch, "no loop slides"):
        sch.rolling_buffer("X0", 0)
    row = sch.get_loops("X1")[0]
    sch.compute_at("X0", row)
    sch.parallel(row)
    with refused(sch, "may not run one after another"):
        sch.rolling_buffer("X0", 0)
