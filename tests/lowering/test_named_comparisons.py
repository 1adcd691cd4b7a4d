"""Index arithmetic must not respell a comparison of integers that are data."""

import itertools

import numpy as np
import pytest

import looptir as lt

TESTS = ("a < b", "a <= b", "a > b", "a >= b", "a == b", "a != b", "a <= 5", "a // 2 < b", "a < u")


@pytest.mark.parametrize("dtype", ["uint64", "int64", "uint32", "int32"])
def test_names_and_scalars_at_the_ends_of_their_dtype(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    ends = [low, low + 1, 0, 5, high // 2, high // 2 + 1, high - 1, high]
    x = np.array(list(itertools.product(ends, ends)), dtype)
    lines = [
        "@T.prim_func",
        f'def main(X: T.Buffer((64, 2), "{dtype}"), u: T.{dtype}, Y: T.Buffer((64, 20), "int32")):',
        "  for i in range(64):",
        "    a = X[i, 0]",
        "    b = X[i, 1]",
        *(f"    Y[i, {n}] = 1 if {test} else 2" for n, test in enumerate(TESTS)),
        *(f"    if {test}: Y[i, {n + 10}] = 1" for n, test in enumerate(TESTS)),
        "  for i in range(64):",
        "    if 7 <= u: Y[i, 19] = 1",
    ]
    func = lt.script.from_source("\n".join(lines))
    expected, found = np.zeros((2, 64, 20), "int32")
    lt.interpret(func, x, int(high), expected)
    lt.build(func, "c")(x, int(high), found)
    np.testing.assert_array_equal(found, expected)
