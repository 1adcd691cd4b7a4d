"""What trials are checked against, and what a database remembers of them."""

import contextlib
import sqlite3

import numpy as np
import pytest

import looptir as lt
from looptir import ops
from looptir.auto.tuning.comparison import reference_results
from looptir.auto.tuning.problem import make_arguments
from looptir.script import tir as T
from tests.auto.rules.test_scatter import program


def test_the_reference_is_no_less_accurate_than_a_trial():
    x, arrays = ops.placeholder((10**6,)), [np.full(10**6, 0.1, "float32"), np.zeros((), "float32")]
    _, total = reference_results(ops.function([x], ops.sum(x)), lt.Target("c"), arrays)
    np.testing.assert_allclose(total, 10**5, rtol=3e-6)


def test_a_narrow_sum_may_be_added_in_a_row_and_a_failed_run_may_be_repeated(tmp_path):
    @T.prim_func
    def total(X: T.Buffer((64, 4096), "float16"), Y: T.Buffer((64,), "float16")):
        for i in range(64):
            Y[i] = 0
            for k in range(4096):
                Y[i] += X[i, k]

    space, database = lt.Space(total, lambda sch: None), tmp_path / "db"
    with pytest.raises(lt.BuildError, match="1 wrong"):
        lt.tune(space, "c", 1, database, tolerance=0.01, progress=False)
    assert lt.tune(space, "c", 1, database, progress=False).counts == {"ok": 1}

    with contextlib.closing(sqlite3.connect(database)) as opened, opened:
        opened.execute("UPDATE problems SET program = '', script = replace(script, '64', '0x40')")
    assert lt.auto_schedule(total, "c", database).explain().startswith("Tuned")


@pytest.mark.parametrize("fact", ["distinct", "distinct_rows", "sorted"])
def test_random_indices_are_in_range_and_meet_their_facts(fact):
    func = program("two caches", 20, 4, 25, fact)
    lt.interpret(func, *make_arguments(func, {}))


def test_lengths_are_never_made_up():
    @T.prim_func
    def prefix(X: T.Buffer((64,)), count: T.Buffer((1,), "int32"), Y: T.Buffer((64,))):
        for i in range(count[0]):
            Y[i] = X[i]

    with pytest.raises(lt.ArgumentError, match="count decides how long loop i is"):
        lt.tune(prefix, "c")
