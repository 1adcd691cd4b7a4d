"""A quick slice of the random schedules; `python -m tests.support.fuzz` runs more."""

from argparse import Namespace

import pytest

from looptir.schedule.trace.steps import STEP_NAMES
from tests.support.fuzz.campaign import run_campaign
from tests.support.fuzz.run import Fault, Tally, run_found, run_seed, try_seed
from tests.support.fuzz.steps import DRAWS


@pytest.mark.parametrize("first", range(0, 40, 20))
def test_random_schedules_keep_their_meaning(first):
    tally = Tally()
    for seed in range(first, first + 20):
        run_seed(seed, tally)
    assert tally.accepted.total() > tally.refused.total() > 0


@pytest.mark.parametrize("number", range(3))
def test_an_init_does_not_run_again_where_a_guard_leaves_no_term(number):
    assert len(run_found(f"lone_init_{number}.txt").sch.history) > 1


def test_every_step_is_drawn():
    queries = {name for name in STEP_NAMES if name.startswith("get_")}
    assert STEP_NAMES - queries - {"work_on", "enter_postproc"} == set(DRAWS)


def test_a_wrong_result_is_reported():
    def forgetful_back_end(outcome):
        outcome.assert_agrees(lambda *arrays: None)

    with pytest.raises(Fault, match="seed 3"):
        run_seed(3, Tally(), [forgetful_back_end])


def test_processes_give_the_tally_of_one_and_a_time_limit_says_what_was_left(capsys):
    def report(jobs, seconds):
        options = Namespace(seeds=range(6), jobs=jobs, seconds=seconds)
        assert run_campaign(options, Tally, try_seed) == 0
        return capsys.readouterr().out

    alone = report(1, 600).rpartition(", in ")[0]
    assert alone.endswith("6 schedules, 0 faults")
    assert report(2, 600).startswith(alone)
    assert "6 of the 6 seeds did not finish" in report(2, 0)
