"""The search, with made-up times in place of measurements."""

import contextlib
import itertools

import looptir as lt
from looptir.auto.tuning import Trial
from looptir.auto.tuning.problem import Problem
from looptir.auto.tuning.records import Database
from looptir.auto.tuning.spaces import drawn_proposals
from tests.support import tuning


def search(space, cost, trials=None):
    labels = []
    with contextlib.closing(Database(None)) as database:
        records = database.records(Problem("", "c"), "")
        for found in itertools.islice(filter(None, drawn_proposals(space, records, 0)), trials):
            labels.append(found.label)
            trial = Trial(found.key, found.label, "ok", cost(found.label), found.trace)
            records.add(space.key, trial)
    return labels


def test_a_small_space_is_gone_through_once_and_ends():
    labels = search(tuning.space(), lambda label: 1.0)
    assert len(labels) == len(set(labels)) >= 24
    assert "4×4×4" in labels


def test_the_search_closes_in_on_fast_schedules():
    def six_dice(sch):
        for _ in range(6):
            sch.sample_categorical([1, 2, 3, 4, 5, 6], [1] * 6)

    def total(label):
        return float(sum(map(int, label.split(", "))))

    totals = list(map(total, search(lt.Space(tuning.doubling(), six_dice), total, 200)))
    assert sum(found <= 10 for found in totals) > 10  # Of 200 blind draws, about one would be.


def test_a_choice_may_depend_on_an_earlier_one():
    def dependent(sch):
        count = sch.get(sch.sample_categorical([1, 2, 5], [1, 1, 1]))
        sch.sample_categorical(list(range(count)), [1] * count)
        sch.sample_categorical([7, 8], [1, 1])
        sch.sample_categorical([0, 9], [1, 1], decision=1)

    labels = search(lt.Space(tuning.doubling(), dependent), lambda label: 1.0)
    expected = [f"{n}, {i}, {j}, 9" for n in (1, 2, 5) for i in range(n) for j in (7, 8)]
    assert sorted(labels) == expected
