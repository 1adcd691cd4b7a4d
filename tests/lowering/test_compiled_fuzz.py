"""A quick slice of the compiled schedules; `python -m tests.support.fuzz.compiled` runs more."""

import pytest

import looptir as lt
from tests.support.fuzz.compiled import Builds
from tests.support.fuzz.run import run_found

SEEDS = range(12)


def test_random_schedules_agree_with_the_interpreter(target):
    builds = Builds(target)
    for seed in SEEDS:
        builds.run(seed)
    assert builds.agreed["c"] == len(SEEDS)
    assert builds.agreed["mapped"] >= 0.7 * len(SEEDS)


@pytest.mark.parametrize("number", range(3))
def test_conditional_loads_survive_the_host_compilers_vectoriser(number):
    outcome = run_found(f"conditional_load_{number}.txt")
    outcome.assert_agrees(lt.build(outcome.sch.func, "c"))
