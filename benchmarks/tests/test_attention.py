"""The attention benchmark, at tiny sizes on the CPU."""

import contextlib
import json
import math
from dataclasses import replace
from functools import partial

import pytest

torch = pytest.importorskip("torch")

import looptir as lt  # noqa: E402
from benchmarks.attention import __main__ as command  # noqa: E402
from benchmarks.attention import cases, peers  # noqa: E402
from benchmarks.attention.cases import Attention, Loss  # noqa: E402
from benchmarks.attention.contest import Outcome, Referee, measured  # noqa: E402
from benchmarks.attention.exact import errors_of, exact_samples, operands  # noqa: E402
from benchmarks.building import Built, attempted_in_parallel  # noqa: E402
from benchmarks.tests import pretend  # noqa: E402

TINY = Attention(2, 4, 19, 16)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("case", "running"),
    [
        (replace(TINY, causal=True), {"flash", "flex"}),
        (replace(TINY, group=2, decoding=True), {"flash", "flex"}),
        (replace(TINY, causal=True, window=3, cap=2, alibi=True, group=2), {"flex"}),
        (replace(TINY, causal=True, backward=True, group=2), {"flash"}),
        (Loss(9, 50, 16), {"compiled"}),
    ],
    ids=str,
)
def test_the_function_the_peers_and_the_reference_agree(case, running, monkeypatch):
    monkeypatch.setattr(peers, "_compiled", lambda function: function)
    others = dict(peers.OF_LOSS if isinstance(case, Loss) else peers.OF_ATTENTION)
    if getattr(case, "backward", False):
        del others["flex"]  # It has no backward pass on the CPU.
    contenders = {"looptir": lt.build(case.func(), "c"), **others}
    outcome = measured(pretend.Cpu(), case, contenders, 1, lambda name: None)
    assert not outcome.faults
    assert set(outcome.microseconds) == {"looptir", *running}
    assert set(outcome.unsupported) == set(others) - running
    assert all(error < 0.01 for errors in outcome.errors.values() for error in errors)


def test_a_missed_element_is_found_outside_the_sampled_heads():
    inputs, _ = operands(TINY, "cpu")
    exact, out = exact_samples(TINY, inputs), peers.OF_ATTENTION["flash"](TINY, "cpu")(*inputs)
    assert errors_of(TINY, [out], exact)[0] < 0.01
    out[0, 1, 3, 3] = math.nan
    assert math.isnan(errors_of(TINY, [out], exact)[0])


def test_a_row_fails_at_over_twice_the_fastest_peers_error():
    def row(*errors):
        times = {"looptir": 2, "flash": 4, "cudnn": 3}
        outcome = Outcome(times, {"looptir": errors, "cudnn": (4e-3, 1e-3), "flash": (1, 1)})
        return command.row_of(TINY, {"looptir": Built(None, "tiles", 1)}, outcome)

    assert (row(8e-3, 2e-3).faults, row(8e-3, 2e-3).speedup) == ([], 1.5)
    assert "FAILED looptir: an error of 2.1e-03 is over twice cudnn's" in str(row(1e-3, 2.1e-3))


def test_a_failed_build_spares_the_others():
    jobs = {"bad": lambda: 1 / 0, "good": partial(lt.Schedule, Loss(9, 50, 16).func())}
    built = attempted_in_parallel(jobs, lt.Target("c"))
    assert isinstance(built["good"], Built)
    row = command.row_of(TINY, {"looptir": built["bad"]}, Outcome())
    assert "FAILED looptir: not built: ZeroDivisionError" in str(row)
    assert "FAILED the peers: none ran" in str(row)


def test_a_contender_that_hangs_is_stopped():
    with contextlib.closing(Referee(gpu := pretend.Cpu())) as referee:
        assert referee.outcome(TINY, {}, 1) == Outcome()  # The process is now up.
        gpu.other_seconds = 2
        outcome = referee.outcome(TINY, {"slow": pretend.hanging}, 1)
    assert outcome.faults["slow"] == "it did not finish in 2 s"


def test_a_run_outlives_its_failures(monkeypatch, tmp_path, capsys):
    failing = {name: getattr(pretend, name) for name in ("raising", "dying", "wrong")}
    monkeypatch.setattr(peers, "OF_ATTENTION", peers.OF_ATTENTION | failing)
    monkeypatch.setattr(cases, "suites", lambda seed=0: {"a": [TINY], "b": [Loss(9, 50, 16)]})
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "no GPU")
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    path = tmp_path / "run.json"
    arguments = [
        "--peers",
        "cudnn,raising,dying,wrong,flash",
        "--only",
        "4x19",
        "--candidates",
        "1",
    ]
    assert command.main(pretend.Cpu(), [*arguments, "--json", str(path)]) == 1
    ((row,),) = json.loads(path.read_text("utf-8"))["suites"].values()
    assert (row["microseconds"], row["peer"], row["others"]) == (7, "flash", {"flash": 5})
    assert list(row["unsupported"]) == ["cudnn"]
    assert row["schedule"] and row["candidates"][0].startswith("candidate 1: ")
    shown = capsys.readouterr().out
    for fault in ("raising: ValueError: no luck", "dying: its process died", "wrong: wrong result"):
        assert f"FAILED {fault}" in shown


def test_every_case_has_a_function_and_a_name_of_its_own():
    every = [case for suite in cases.suites().values() for case in suite]
    assert len({str(case) for case in every}) == len(every)
    assert all(case.func().buffers for case in every)
    assert cases.suites(1)["fresh"] != cases.suites(2)["fresh"]
    assert replace(TINY, causal=True, window=1).flop == 4 * 2 * 4 * (2 * 19 - 1) * 16
