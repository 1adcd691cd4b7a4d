"""`rotate` writes a loop's stages, and refuses what could not be built."""

import pytest

import looptir as lt
from tests.support.block_motion import refused
from tests.support.online_softmax import Softmax


def test_the_block_lags_and_goes_behind_the_other():
    sch = Softmax().schedule()
    sch.rotate("values", after="scores")
    sch.ping_pong(step := sch.get_loops("scores")[-1])
    notes = dict(sch.get(step).annotations)
    assert notes["software_pipeline_stage"] == (*[0] * 12, 1)
    assert notes["software_pipeline_order"] == (0, 1, 2, 3, *range(5, 13), 4)
    again = Softmax().schedule()
    lt.Trace.from_python(str(sch.trace)).apply_to_schedule(again)
    assert lt.ir.structural_equal(again.func, sch.func)


@pytest.mark.parametrize(
    ("softmax", "block", "after", "why"),
    [
        (Softmax(), "scores", "values", "does not come before"),
        (Softmax(), "values", "start", "not in different statements of one serial loop"),
        (Softmax(), "exp", "scores", '"sum" would overtake "exp"'),
        (Softmax(), "values", "rescale", "acc carries values"),
        (Softmax(values="K", depth=1), "values", "scores", "SK would be in use for two steps"),
    ],
)
def test_refusals(softmax, block, after, why):
    with refused(sch := softmax.schedule(), why):
        sch.rotate(block, after)


def test_loads_need_a_producer_first():
    sch = Softmax(specialize=False).schedule()
    step = sch.get_loops("scores")[-1]
    with refused(sch, "specialize it"):
        sch.rotate("values", "scores")
    with refused(sch, "specialize it"):
        sch.ping_pong(step)


def test_one_warpgroup_takes_no_turns():
    with refused(sch := Softmax(warpgroups=1).schedule(), "two or more"):
        sch.ping_pong(sch.get_loops("scores")[-1])
