"""Consumers whose statements have stages, and warpgroups that issue their wgmmas in turn."""

import pytest

import looptir as lt
from looptir.ir import stmt
from tests.lowering.passes import HOPPER, around, calls, events, nodes, shape
from tests.support.backends import build
from tests.support.online_softmax import Softmax


def rotated(softmax, ping_pong=False):
    sch = softmax.schedule()
    sch.rotate("values", after="scores")
    if ping_pong:
        sch.ping_pong(sch.get_loops("scores")[-1])
    return sch


def staged(softmax, **firsts):
    """Each named block, with those after it, is in the stage given. Earlier stages go first."""
    sch, stages = softmax.schedule(), [0]
    for name in softmax.blocks:
        stages.append(firsts.get(name, stages[-1]))
    sch.annotate(sch.get_loops("scores")[-1], "software_pipeline_stage", stages[1:])
    return sch


def test_the_softmax_runs_under_the_last_steps_second_gemm():
    _, after = around("place_waits", rotated(Softmax(steps=4)))
    steady = next(loop for loop in nodes(after, stmt.For) if loop.extent == 3)
    shown = ("acquire", "async", "wait", "release", "write e", "write p")
    assert [x for x in events(steady) if x.startswith(shown) and "part" not in x] == [
        *("acquire SK", "async wgmma", "acquire SV", "async wgmma"),
        *("wait wgmma 1", "release SK", "write e"),
        *("wait wgmma 0", "release SV", "write p"),
    ]


@pytest.mark.parametrize(
    "softmax",
    [
        Softmax(steps="n", depth=1, tiles=2, mask="j > i"),
        Softmax(steps="n", warpgroups=3, cluster=2, tiles=2, values="K"),
    ],
)
def test_any_number_of_steps_from_zero(target, softmax):
    softmax.check(build(rotated(softmax, ping_pong=True), target))


def test_scores_that_run_ahead_get_two_copies(target):
    softmax = Softmax(steps="n", tiles=2)
    sch = staged(softmax, logits=1, rescale=2)
    before, after = around("plan_pipelines", sch)
    assert shape(after, "s") == (2, *shape(before, "s"))
    softmax.check(build(sch, target))


def test_an_operand_needs_a_stage_for_each_step_that_uses_it():
    with pytest.raises(lt.BuildError, match=r"(?s)SK is in use for 3 steps.*pipeline\(step, 3\)"):
        lt.lower(staged(Softmax(values="K"), rescale=2), HOPPER)


def test_gemms_that_stand_together_share_one_turn():
    _, after = around("take_turns", rotated(Softmax(steps=4), ping_pong=True))
    steady = next(loop for loop in nodes(after, stmt.For) if loop.extent == 3)
    turns = [name for name in calls(steady) if name.startswith("named_barrier")]
    assert turns == ["named_barrier", "named_barrier_arrive"]
