import numpy as np
import pytest

import looptir as lt
from looptir.runtime.timing import measure
from tests.support.backends import ALL_TARGETS
from tests.support.programs import axpy_program, build_program


def test_batches_grow_until_they_last_long_enough():
    counts = []

    def stopwatch(count):
        counts.append(count)
        return count * 2e-6

    timing = measure(stopwatch, lt.cpu(), number=1, repeat=3, min_repeat_ms=10)
    assert timing.results == pytest.approx([2e-6] * 3)
    assert all(5000 <= count <= 6001 for count in counts[-3:]) and len(counts) <= 6


def test_statistics():
    timing = lt.runtime.Timing((1.0, 2.0, 6.0), lt.cpu())
    assert (timing.mean, timing.median, timing.min, timing.max) == (3, 2, 1, 6)
    assert timing.std == pytest.approx((14 / 3) ** 0.5)


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_the_function_runs_as_often_as_asked_and_the_simulator_is_named(target):
    mod = build_program(axpy_program(target), target)
    x, y = np.ones(2, "float32"), np.zeros(2, "float32")
    timing = mod.time_evaluator(mod.entry_name, mod.device, number=2, repeat=3)(1, x, y)
    simulated = mod.target.kind == "cuda-sim"
    assert y.tolist() == [6 if simulated else 7] * 2
    assert len(timing.results) == 3
    assert timing.simulated == ("simulator" in str(timing)) == simulated


@pytest.mark.parametrize(
    "options",
    [{"number": 0}, {"repeat": 1.5}, {"min_repeat_ms": np.nan}, {"dev": "cpu"}, {"func_name": "f"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(lt.ArgumentError):
        build_program(axpy_program("c"), "c").time_evaluator(**options)
