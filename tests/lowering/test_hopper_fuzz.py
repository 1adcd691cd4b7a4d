"""A quick slice of the random Hopper schedules; `python -m tests.support.fuzz.hopper` runs more."""

import pytest

from tests.support.fuzz import registers
from tests.support.fuzz.hopper import Runs


def test_random_fused_products_agree_with_the_cpu(target):
    runs = Runs(target)
    for seed in range(1, 5):
        runs.run(seed)
    assert runs.ends["agreed"] >= 2


@pytest.mark.parametrize(("first", "kind"), [(0, "reductions"), (1, "pipelines")])
def test_random_work_in_registers_is_right(target, first, kind):
    runs, seeds = registers.Runs(target), iter(range(first, 24, 2))
    while runs.ends[f"{kind}: agreed"] < 2:
        runs.run(next(seeds))
