"""`bar.arrive` counts towards a named barrier without waiting for it."""

import numpy as np
import pytest

import looptir as lt
from tests.support.cuda_kernels import TestKernel


def run(target, first, second):
    """Each of two warps runs its own code."""
    out, body = np.zeros(32, "int32"), f"if (t < 32) {{ {first} }} else {{ {second} }}"
    TestKernel(body, 64, shared={"S": ("int32", 32)}).run(target, out=out)
    return out


def test_an_arrival_publishes_what_came_before_it(target):
    # Had the first warp waited at barrier 1, it would never have reached barrier 2.
    first = "S[t] = t; named_barrier_arrive<64>(1); named_barrier<64>(2);"
    second = "named_barrier<64>(2); named_barrier<64>(1); out[t - 32] = S[63 - t];"
    np.testing.assert_array_equal(run(target, first, second), np.arange(32)[::-1])


@pytest.mark.parametrize(
    ("first", "second", "fault"),
    [
        (
            "named_barrier_arrive<64>(1); S[t] = t;",
            "named_barrier<64>(1); out[t - 32] = S[t - 32];",
            "race",
        ),
        (
            "named_barrier_arrive<64>(1); out[t] = S[t];",
            "S[t - 32] = t; named_barrier<64>(1);",
            "race|uninitialised",
        ),
        ("named_barrier_arrive<64>(1);", "named_barrier<64>(1); named_barrier<64>(1);", "deadlock"),
    ],
)
def test_it_orders_nothing_else_and_counts_once(first, second, fault):
    with pytest.raises(lt.SimulationError, match=fault):
        run("cuda-sim", first, second)
