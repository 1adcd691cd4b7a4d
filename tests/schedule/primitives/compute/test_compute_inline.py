"""compute_inline and reverse_compute_inline."""

import numpy as np
import pytest

from tests.support.block_motion import (
    UNTOUCHED,
    blocks,
    check,
    matmul,
    nest,
    numbers,
    predicate,
    refused,
    schedule,
)

A = numbers(4, 6)
B = A * 2 + np.arange(6)
GRID = {"i": 4, "j": 6}
PRODUCER = "B[vi, vj] = A[vi, vj] * 2.0 + vj"


def chain(shape, consumer, *between, producer=PRODUCER, where=None):
    return schedule(
        {"A": (4, 6), "C": shape},
        {"B": (4, 6)},
        nest("B", GRID, producer),
        *between,
        nest("C", dict(zip("ijk", shape, strict=False)), consumer, where=where),
    )


@pytest.mark.parametrize(
    ("producer", "stored"),
    [
        (PRODUCER, B),
        ("held = A[vi, vj] + 1.0\nB[vi, vj] = held * held", (A + 1) ** 2),
        ("B[3 - vi, vj] = A[vi, vj]", A[::-1]),
        ("B[(vj * 4 + vi) // 6, (vj * 4 + vi) % 6] = A[vi, vj]", A.T.reshape(4, 6)),
    ],
)
def test_compute_inline_into_every_load(producer, stored):
    consumer = "C[vi, vj] = T.if_then_else(vj > 0 and B[vi, vj - 1] > 0.0, B[vi, vj], 9.0)"
    sch = chain((4, 6), consumer, producer=producer)
    sch.compute_inline("B")
    assert (blocks(sch), sch.func.body.allocs) == (["C"], ())
    check(sch, [A], np.where(np.pad(stored, [(0, 0), (1, 0)])[:, :6] > 0, stored, 9))


def test_compute_inline_keeps_the_rounding_of_the_buffer():
    sch = schedule(
        {"A": (4, 6), "C": (4, 6)},
        {"B": ((4, 6), "float16")},
        nest("B", GRID, "B[vi, vj] = A[vi, vj] + 4097.0"),
        nest("C", GRID, "C[vi, vj] = B[vi, vj]"),
    )
    sch.compute_inline("B")
    check(sch, [A], (A + 4097).astype("float16"))


def test_compute_inline_into_a_blockized_copy():
    sch = chain((4, 6), "C[vi, vj] = B[vi, vj]")
    copy = sch.cache_read("C", 0, "shared")
    sch.compute_at(copy, sch.split(sch.get_loops("C")[0], [None, 3])[0])
    sch.blockize(sch.get_loops(copy)[-1])
    sch.compute_inline("B")
    check(sch, [A], B)


def test_compute_inline_watches_its_inputs():
    sch = chain((4, 6), "C[vi, vj] = B[vi, vj]", nest("spoil", GRID, "A[vi, vj] = 0.0"))
    with refused(sch, r'"spoil" writes A\[0, 0\] before "C" reads it'):
        sch.compute_inline("B")
    sch = chain((4, 6), "A[vi, vj] = B[3 - vi, vj]")
    with refused(sch, "changes before its output is read"):
        sch.compute_inline("B")
    sch = chain((4, 6), "A[vi, vj] = B[vi, vj]")
    sch.compute_inline("B")
    check(sch, [A, A], B, A)


def test_compute_inline_refuses_what_is_no_definition():
    sch = matmul(2, 2, 2)
    back = sch.cache_write("C", 0, "local")
    with refused(sch, "is a reduction"):
        sch.compute_inline("C")
    with refused(sch, "writes the parameter C"):
        sch.compute_inline(back)
    sch = chain((4, 6), "C[vi, vj] = B[vi, 0]", producer="B[vi, 0] = A[vi, vj]")
    with refused(sch, "does not tell the value of vj"):
        sch.compute_inline("B")


EPILOGUES = {
    "bias": ((4, 6), "C[vi, vj] = B[vi, vj] * B[vi, vj] + A[0, vj]", B * B + A[0]),
    "transposed": ((6, 4), "C[vi, vj] = B[vj, vi]", B.T),
    "reshaped": (
        (3, 4, 2),
        "C[vi, vj, vk] = B[vj, vi * 2 + vk]",
        B.reshape(4, 3, 2).swapaxes(0, 1),
    ),
    "flattened": ((24,), "C[vi] = B[vi // 6, vi % 6]", B.ravel()),
    "cropped": ((3, 4), "C[vi, vj] = B[vi, vj + 1]", B[:3, 1:5]),
    "strided": ((4, 3), "C[vi, vj] = B[vi, vj * 2 + 1]", B[:, 1::2]),
    "one row": ((6,), "C[vi] = B[2, vi]", B[2]),
    "update": ((4, 6), "C[vi, vj] += B[vi, vj]", B + UNTOUCHED),
}


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize(("shape", "consumer", "expected"), EPILOGUES.values(), ids=EPILOGUES)
def test_reverse_compute_inline(shape, consumer, expected, scheduled):
    sch = chain(shape, consumer)
    if scheduled:
        _, inner = sch.split(sch.fuse(*sch.get_loops("B")), [None, 5])
        sch.distribute(inner)
    sch.reverse_compute_inline("C")
    assert (blocks(sch), sch.func.body.allocs) == (["B"], ())
    check(sch, [A], expected)


def test_reverse_compute_inline_adds_only_the_guards_that_it_needs():
    sch = chain((4, 6), "C[vi, vj] = B[vi, vj]")
    sch.split(sch.get_loops("B")[1], [None, 4])
    sch.reverse_compute_inline("C")
    assert predicate(sch, "B") == "j_0 * 4 + j_1 < 6"
    sch = chain((4, 6), "C[vi, vj] = B[vi, vj]", where="j % 3 != 1")
    sch.reverse_compute_inline("C")
    check(sch, [A], np.where(np.arange(6) % 3 != 1, B, UNTOUCHED))


@pytest.mark.parametrize(
    ("shape", "consumer", "why"),
    [
        ((4, 5), "C[vi, vj] = B[vi, vj] + B[vi, vj + 1]", "more than one element"),
        ((4, 6), "C[vi, vj] = B[vi, 0]", "for many values of vj"),
        ((4, 7), "C[vi, vj] = T.if_then_else(vj < 6, B[vi, vj], 0.0)", "reads no element of B"),
        ((4, 6), "A[3 - vi, vj] = B[vi, vj]", r"writes A\[\d, 0\] at .* before"),
        ((4, 6), "C[0, vj] = B[vi, vj]", "may touch one element"),
    ],
)
def test_reverse_compute_inline_refusals(shape, consumer, why):
    sch = chain(shape, consumer)
    with refused(sch, why):
        sch.reverse_compute_inline("C")


def test_reverse_compute_inline_refuses_a_second_reader():
    sch = chain((4, 6), "C[vi, vj] = B[vi, vj]", nest("also", GRID, "A[vi, vj] = B[vi, vj]"))
    with refused(sch, '"also" also reads B'):
        sch.reverse_compute_inline("C")
