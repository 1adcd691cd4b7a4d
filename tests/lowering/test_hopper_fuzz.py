"""A quick slice of the random Hopper schedules; `python -m tests.support.fuzz.hopper` runs more."""

from tests.support.fuzz import registers
from tests.support.fuzz.hopper import Runs


def test_random_fused_products_agree_with_the_cpu(target):
    runs = Runs(target)
    for seed in range(1, 5):
        runs.run(seed)
    assert runs.ends["agreed"] >= 2


def test_random_reductions_and_softmax_pipelines_are_right(target):
    runs = registers.Runs(target)
    for seed in range(2, 8):
        runs.run(seed)
    assert runs.ends["reductions: agreed"] and runs.ends["pipelines: agreed"]
