"""One seed: a program, a random schedule of it, and the checks after every step."""

import contextlib
import random
import traceback
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

import looptir as lt
from looptir.ir.analysis.access import Site, sites
from looptir.ir.stmt import Store
from tests.support.fuzz.programs import SIZE_VALUES, Program, draw_program, stored_program
from tests.support.fuzz.steps import DRAWS, Chooser, NothingToChoose, follow_up, ill_typed
from tests.support.schedules import assert_well_formed

ATTEMPTS = (6, 10, 14, 24)
MISUSES = 3
WORK_LIMIT = 20_000  # stores; a schedule that recomputes more than this ends there
_REFUSED = object()


@dataclass
class Tally:
    accepted: Counter = field(default_factory=Counter)
    refused: Counter = field(default_factory=Counter)
    unproved: Counter = field(default_factory=Counter)  # among the refused
    kinds: Counter = field(default_factory=Counter)

    def __str__(self):
        rows = [f"{'primitive':<26}{'accepted':>9}{'refused':>9}{'unproved':>9}"]
        for name in DRAWS:
            counts = (self.accepted[name], self.refused[name], self.unproved[name])
            rows.append(f"{name:<26}" + "".join(f"{count:>9}" for count in counts))
        return "\n".join(rows)


@dataclass
class Outcome:
    program: Program
    sch: lt.Schedule
    expected: list[list[np.ndarray]]  # for each of the program's cases, its arguments afterwards

    def assert_agrees(self, call):
        """`call(*arrays)`, which works in place, gives what the unscheduled program does."""
        # A running mean is no whole number, so those sums are rounded.
        is_exact = not any(name.endswith("_update") for name, _ in self.sch.history)
        for arguments, expected in zip(self.program.cases, self.expected, strict=True):
            for actual, wanted in zip(_after(call, arguments), expected, strict=True):
                if is_exact or wanted.dtype.kind != "f":
                    np.testing.assert_array_equal(actual, wanted)
                else:
                    slack = 1e-4 * np.abs(wanted).max(initial=10)
                    np.testing.assert_allclose(actual, wanted, atol=slack)


class Fault(AssertionError):
    """A check failed. The message holds what it takes to see why; the cause says which check."""


def run_seed(seed, tally, final_checks=()):
    """Each of `final_checks` gets the `Outcome`, and raises if the finished schedule is wrong."""
    rng = random.Random(seed)
    program = draw_program(rng)
    tally.kinds.update(program.kinds)
    expected = [_after(_interpreted(program.func), case) for case in program.cases]
    assert not any(np.isnan(array).any() for case in expected for array in case), program.text
    outcome = Outcome(program, lt.Schedule(program.func, seed=seed), expected)
    try:
        _schedule(outcome, rng, tally)
        _check_replay(outcome.sch)
        _misuse(outcome, random.Random(seed))
        for check in final_checks:
            check(outcome)
    except Exception as error:
        versions = [mod["main"].script() for _, mod in outcome.sch.history[-2:]]
        raise Fault("\n".join([f"seed {seed}", str(outcome.sch.trace), *versions])) from error
    return outcome


def run_found(name):
    """A schedule that once showed a fault. It is kept as text, since new draws change a seed's."""
    script, trace = Path(__file__).with_name("found").joinpath(name).read_text().split("---\n")
    program = stored_program(script)
    expected = [_after(_interpreted(program.func), case) for case in program.cases]
    outcome = Outcome(program, lt.Schedule(program.func), expected)
    lt.Trace.from_python(trace).apply_to_schedule(outcome.sch)
    for _, mod in outcome.sch.history[1:]:
        outcome.assert_agrees(_interpreted(mod["main"]))
    return outcome


def try_seed(seed, tally, verbose=False):
    """The text of this seed's fault, or None."""
    try:
        run_seed(seed, tally)
    except Fault as fault:
        cause = fault.__cause__
        place = traceback.extract_tb(cause.__traceback__)[-1]
        headline = str(cause).strip().partition("\n")[0]
        details = "\n" + "".join(traceback.format_exception(fault)) if verbose else ""
        return f"seed {seed}: {type(cause).__name__} in {place.name}: {headline}{details}"
    return None


def _interpreted(func):
    return lambda *arrays: lt.interpret(func, *arrays)


def _after(call, arguments):
    arrays = [array.copy() for array in arguments]
    call(*arrays)
    return arrays


def _schedule(outcome, rng, tally):
    chooser = Chooser(outcome.sch, rng)
    weights = [weight for weight, _ in DRAWS.values()]
    for name in rng.choices(list(DRAWS), weights, k=rng.choice(ATTEMPTS)):
        with contextlib.suppress(NothingToChoose):
            step = name, DRAWS[name][1](chooser)
            while step and (result := _attempt(outcome, tally, *step)) is not _REFUSED:
                step = follow_up(chooser, *step, result)
        if _work(outcome.sch.func) > WORK_LIMIT:
            break


def _attempt(outcome, tally, name, args):
    sch = outcome.sch
    mod, steps = sch.mod, len(sch.trace)
    try:
        result = getattr(sch, name)(*args)
    except lt.LooptirError as error:
        tally.refused[name] += 1
        tally.unproved[name] += "could not be proved" in str(error)
        assert sch.mod is mod and len(sch.trace) == steps, f"a refused {name} left a mark"
        return _REFUSED
    tally.accepted[name] += 1
    if sch.mod is not mod:
        outcome.assert_agrees(_interpreted(sch.func))
        assert_well_formed(sch.func)
    return result


def _misuse(outcome, rng):
    """Steps with an argument of any type, each on a copy. What is accepted must still work."""
    for name in rng.choices([*DRAWS, *["annotate"] * 6], k=MISUSES):
        trial = replace(outcome, sch=outcome.sch.copy())
        with contextlib.suppress(NothingToChoose):
            args = ill_typed(Chooser(trial.sch, rng), name)
            try:
                if _attempt(trial, Tally(), name, args) is _REFUSED:
                    continue
                _check_replay(trial.sch)
                for target in ("c", "cuda-sim"):
                    with contextlib.suppress(lt.LooptirError):
                        lt.lower(trial.sch, target)
            except Exception as error:
                error.add_note(f"in {name}{tuple(args)}")
                raise


def _work(func):
    """About how many stores a run takes."""
    total = 0
    for stmt, site in sites(func.body, Site.of(func)):
        if isinstance(stmt, Store):
            ranges = site.loop_ranges
            largest = type(ranges)(ranges.extents, ranges.sizes, size_limit=max(SIZE_VALUES))
            total += np.prod([float(largest.interval(e)[1]) for e in ranges.extents.values()])
    return total


def _check_replay(sch):
    """The printed trace takes the original through the same versions."""
    again = lt.Schedule(sch.history[0][1])
    lt.Trace.from_python(str(sch.trace)).apply_to_schedule(again)
    for (_, replayed), (_, original) in zip(again.history, sch.history, strict=True):
        lt.ir.assert_structural_equal(replayed, original)
