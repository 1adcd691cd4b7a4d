"""Files that earlier versions wrote or read keep loading. Add samples; never regenerate one."""

from pathlib import Path

import numpy as np
import pytest

import looptir as lt
from tests.support.schedules import numbers

SAMPLES = Path(__file__).parent / "samples"


def script(name):
    return lt.script.from_source((SAMPLES / name).read_text("utf-8"), filename=name)


@pytest.mark.parametrize("name", ["matmul.txt", "scheduled.txt"])
def test_a_product_as_written_and_as_printed(name):
    a, b = numbers(8, 4, dtype="float16"), numbers(4, 6, dtype="float16")
    c = np.full((8, 6), np.nan, "float32")
    lt.interpret(script(name), a, b, c)
    np.testing.assert_array_equal(c, a @ b)


def test_constants_and_macros():
    y = np.zeros(4, "float32")
    lt.interpret(script("macros.txt"), np.array([1, 2, -3, -4], "float32"), y)
    assert y.tolist() == [10, -20, 0, 40]


def test_a_module_with_a_symbolic_size():
    x, y = numbers(7, dtype="int32"), np.zeros(7, "int32")
    lt.interpret(script("symbolic.txt"), x, y)
    np.testing.assert_array_equal(y, [0, *np.diff(x)])


def test_layouts_and_loop_kinds():
    x, y = np.arange(32, dtype="uint8").reshape(2, 16), np.zeros((2, 16), "int16")
    lt.interpret(script("layouts.txt"), x, y)
    np.testing.assert_array_equal(y[:, :8], x[:, :7:-1] >> 1 & 7)
    np.testing.assert_array_equal(y[:, 8:], [[-1] * 8, [-32768] * 8])


@pytest.mark.parametrize("name", ["trace_v1.txt", "trace_v1.json"])
def test_a_trace_still_gives_its_program(name):
    sch = lt.Schedule(script("matmul.txt"))
    lt.Trace.load(SAMPLES / name).apply_to_schedule(sch)
    lt.ir.assert_structural_equal(sch.mod, script("scheduled.txt"))
