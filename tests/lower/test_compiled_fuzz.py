"""A quick slice of the compiled schedules; `python -m tests.support.fuzz.compiled` runs more."""

from tests.support.fuzz.compiled import Builds

SEEDS = range(12)


def test_random_schedules_agree_with_the_interpreter(target):
    builds = Builds(target)
    for seed in SEEDS:
        builds.run(seed)
    assert builds.agreed["c"] == len(SEEDS)
    assert builds.agreed["mapped"] >= 0.7 * len(SEEDS)
