"""Auto-scheduling a function, and running the result."""

import re

import numpy as np

import looptir as lt
from tests.support.backends import build


def whole_numbers(*shape, dtype="float16"):
    """Small ones, whose sums are exact in any order."""
    return np.random.default_rng([len(shape), *shape]).integers(-2, 3, shape).astype(dtype)


def small(target, arch="sm_90a", sms=2):
    """With few SMs, small sizes take the paths of large ones. A real GPU keeps its own arch."""
    if target == "c":
        return target
    return f"{target} -sm_count={sms}" + f" -arch={arch}" * (target == "cuda-sim")


def fields(sch, label):
    text = re.sub(r"\n {11}", " ", sch.explain())
    return re.findall(rf"^  {label}: +(.*)", text, re.MULTILINE)


def checked(func, target, *cases):
    """Each case is the inputs and then the expected result. Returns the kernels' descriptions."""
    sch = lt.auto_schedule(func, target)
    assert fields(sch, "refused") == []
    mod = build(sch, target)
    for *inputs, expected in cases:
        result = np.full(expected.shape, 99, func.buffers[-1].dtype.to_numpy())
        mod(*inputs, result)
        np.testing.assert_allclose(result, expected, rtol=2e-3, atol=1e-5)
    return fields(sch, "chosen")
