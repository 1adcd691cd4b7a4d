"""The rules find scans and argmaxes in plain loops."""

import numpy as np
import pytest

import looptir as lt
from looptir import ops, te
from looptir.script import tir as T
from tests.support.auto import fields
from tests.support.backends import build
from tests.support.scans import BODIES, assert_same, program

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("machine", ["c", "cuda -arch=sm_90a"])
@pytest.mark.parametrize("body", ["exclusive, with its total", "in place", "segmented", "argmax"])
def test_one_long_row_is_shared_out(body, machine):
    trace = str(lt.auto_schedule(program(body, 1, 1 << 22), machine).trace)
    assert "infer_scan" in trace and ("parallel(" if machine == "c" else "blockIdx.x") in trace


@pytest.mark.parametrize("number, body", list(enumerate(BODIES))[::2])
def test_values(number, body, target):
    m, n, sizes = [(2, 9000, None), (5, 100, None), (3, 2000, ("m", "n"))][number % 3]
    func = program(body, *(sizes or (m, n)))
    assert_same(func, lt.compile(func, target), m, n)


@pytest.mark.parametrize("body", ["from the first element", "across rows"])
def test_values_on_the_cpu(body):
    func = program(body, 2, "n")
    assert_same(func, lt.compile(func, "c"), 2, 2500)


def test_a_compaction_is_shared_among_thread_blocks(target):
    func = program("compaction", 2, "n")
    module = lt.compile(func, target)
    assert "take_ticket" in module.get_source()
    assert_same(func, module, 2, 20000)


def test_few_columns_go_in_parts(target):
    x = ops.placeholder((te.var("n"), 40), "int32")
    sch = lt.auto_schedule(ops.function([x], ops.cumsum(x * 2, 0, "int32")), target)
    assert "decompose_scan" in str(sch.trace) and len(fields(sch, "is")) == 3  # `x * 2` is inlined.
    terms = np.random.default_rng(0).integers(-9, 9, (301, 40), "int32")
    sums = np.empty_like(terms)
    lt.build(sch, target)(terms, sums)
    np.testing.assert_array_equal(sums, 2 * terms.cumsum(0))


@T.prim_func
def smoothed(X: T.Buffer((3000,)), Y: T.Buffer((3000,)), a: T.float32):
    h = T.alloc_buffer(())
    h[()] = 0
    for t in range(3000):
        h[()] = a * h[()] + X[t]
        Y[t] = h[()]


def test_a_product_of_slopes_that_leaves_its_range_makes_no_nan(target):
    module = build(lt.auto_schedule(smoothed, target), target)
    for slope, place, value in [(0.5, 3, np.inf), (-0.5, 3, np.inf), (2.0, 2990, 1)]:
        x, got, wanted = np.zeros((3, 3000), "float32")
        x[place] = value
        module(x, got, slope)
        lt.interpret(smoothed, x, wanted, slope)
        np.testing.assert_array_equal(got, wanted)
