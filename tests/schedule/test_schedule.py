"""What all steps share: handles, history, arguments; and the queries, notes and samples."""

import inspect
import math
import random
import subprocess
import sys

import numpy as np
import pytest

from looptir.ir import IRModule, assert_structural_equal
from looptir.ir.stmt import AxisKind
from looptir.schedule import Schedule, ScheduleError, Trace
from looptir.schedule.trace.steps import STEP_NAMES
from tests.support.schedules import (
    assert_computes,
    assert_multiplies,
    assert_refused,
    assert_replays,
    chain,
    matmul,
    nest_of,
    numbers,
    symbolic_matmul,
)


def names(sch, blocks):
    return [sch.get(block).name_hint for block in blocks]


def test_the_history_holds_the_steps_that_changed_the_program():
    func = matmul(4, 4, 4)
    sch = Schedule(func, debug_mask="all")
    i, j, _ = sch.get_loops(sch.get_block("C"))
    sch.reorder(i, j)
    sch.unroll(sch.fuse(i, j))
    assert [name for name, _ in sch.history] == ["original", "fuse", "unroll"]
    assert sch.history[0][1]["main"] is func
    assert sch.history[-1][1]["main"] is sch.func
    assert len(sch.trace) == 5


@pytest.mark.parametrize(
    "arguments",
    [
        {"mod": "script"},
        {"mod": IRModule()},
        {"mod": chain(1, 1), "seed": "x"},
        {"mod": chain(1, 1), "error_render_level": "loud"},
    ],
)
def test_bad_constructor_arguments(arguments):
    with pytest.raises(ScheduleError):
        Schedule(**arguments)


def test_a_brief_refusal_leaves_the_script_out():
    sch = Schedule(matmul(2, 2, 2), error_render_level="fast")
    assert "^^^" not in assert_refused(sch, "why:", "parallel", sch.get_loops("C")[2])


def test_wrong_dead_and_foreign_handles():
    func = matmul(4, 4, 4)
    sch = Schedule(func)
    block = sch.get_block("C")
    i, j, _ = sch.get_loops(block)
    sch.split(i, [2, 2])
    assert_refused(sch, "an earlier step replaced loop i", "unroll", i)
    assert_refused(sch, "an earlier step replaced loop i", "get", i)
    assert_refused(sch, "must be a loop, not <block C>", "unroll", block)
    assert_refused(sch, "must be a block or its name, not <loop j>", "get_loops", j)
    assert_refused(sch, "must be a block, a loop or a sample", "get", "C")
    assert_refused(sch, "another schedule", "unroll", Schedule(func).get_loops("C")[1])
    assert_refused(sch, "missing a required argument: 'factors'", "split", j)
    assert_refused(sch, "unexpected keyword argument 'factor'", "split", j, [4], factor=2)
    assert_refused(sch, 'no block is named "c"\n.*one of root, C', "get_block", "c")


@pytest.mark.parametrize("method", sorted(STEP_NAMES))
def test_any_arguments_give_a_result_or_a_schedule_error(method):
    rng = random.Random(method)
    start = Schedule(chain(4, 4))
    block, loops = start.get_block("B"), start.get_loops("C")
    likely = [block, block, *loops, *loops, 0, 0, 2, "shared", "B", ("write", 0), [2, 2]]
    odd = [None, -1, 1 << 70, 0.5, math.nan, True, "", b"x", [], [[1]], [None], {}, object(), len]
    odd += [loops, [block], np.zeros((2, 2)), lambda *x: x, lambda: 0, start.func.params[0]]
    count = len(inspect.signature(getattr(start, method)).parameters)
    for _ in range(40):
        sch = start.copy()
        args = [rng.choice(rng.choice([likely, likely, odd])) for _ in range(rng.randint(0, count))]
        try:
            getattr(sch, method)(*args)
        except ScheduleError:
            assert sch.mod is start.mod
        else:
            assert_replays(sch)


def test_numpy_integers_and_extents_serve_as_factors():
    sch = Schedule(matmul(4, 2, 6))
    i, j, k = sch.get_loops("C")
    sch.split(i, np.array([2, 2]))
    sch.split(k, (None, sch.get(j).extent))
    assert sch.trace.as_python()[-1].endswith("factors=[None, 2])")
    assert_multiplies(sch, 4, 2, 6)


def test_a_copy_goes_its_own_way():
    sch = Schedule(matmul(4, 4, 4))
    i, j, _ = sch.get_loops("C")
    twin = sch.copy()
    fused = twin.fuse(i, j)
    sch.unroll(i)
    assert (len(nest_of(sch, "C")), len(nest_of(twin, "C"))) == (3, 2)
    assert "fuse" not in str(sch.trace)
    assert_refused(sch, "another schedule", "unroll", fused)
    assert_multiplies(twin, 4, 4, 4)


def test_several_functions():
    sch = Schedule(IRModule({"first": chain(2, 2), "second": matmul(4, 4, 4)}))
    assert_refused(sch, "call work_on", "get_block", "C")
    assert_refused(sch, "no such function", "work_on", "third")
    other = sch.get_loops(sch.get_block("C", func_name="first"))[0]
    sch.work_on("second")
    i, _, _ = sch.get_loops("C")
    assert_refused(sch, "different functions", "reorder", i, other)
    sch.unroll(other)
    sch.parallel(i)
    assert "unroll" in sch.mod["first"].script()
    assert "parallel" in sch.func.script()
    assert_replays(sch)


def test_queries():
    sch = Schedule(chain(2, 3))
    copy = sch.cache_read("B", 0, "local")
    assert names(sch, sch.get_child_blocks("root")) == ["A_local", "B", "C"]
    assert names(sch, sch.get_child_blocks(sch.get_loops("C")[0])) == ["C"]
    assert names(sch, sch.get_producers("B")) == ["A_local"]
    assert names(sch, sch.get_consumers("B")) == ["C"]
    assert sch.get_producers(copy) == sch.get_consumers("C") == []
    assert names(sch, sch.get_output_blocks("root")) == ["C"]
    assert_replays(sch)


def test_get_shows_a_block_under_tensorirs_names():
    sch = Schedule(matmul(2, 3, 4))
    block = sch.get(sch.get_block("C"))
    assert [(axis.var.name, axis.dom.extent) for axis in block.iter_vars] == [
        ("vi", 2),
        ("vj", 3),
        ("vk", 4),
    ]
    assert block.iter_vars[2].iter_type is AxisKind.REDUCE
    assert [read.buffer.name for read in block.reads] == ["A", "B"]
    assert [(str(span.min), span.extent) for span in block.reads[1].region] == [
        ("vk", 1),
        ("vj", 1),
    ]
    assert block.writes[0].buffer is sch.func.params[2]


def test_annotations():
    sch = Schedule(matmul(2, 3, 4))
    block, k = sch.get_block("C"), sch.get_loops("C")[2]
    sch.annotate(k, "stages", [0, 0, sch.sample_categorical([3], [1.0])])
    sch.annotate(block, "note", 'it\'s "x"\n')
    sch.annotate(block, "zero", 0)
    sch.annotate(block, "scale", -math.inf)
    sch.unannotate(block, "zero")
    assert sch.get(k).annotations == (("stages", (0, 0, 3)),)
    assert sch.get(block).annotations == {"note": 'it\'s "x"\n', "scale": -math.inf}
    assert_refused(sch, "no annotation 'zero'", "unannotate", block, "zero")
    assert_refused(sch, "call pipeline", "annotate", k, "pipeline", 2)
    assert_refused(sch, "call tensorize", "unannotate", block, "tensorize")
    assert_refused(sch, "ann_val must be", "annotate", k, "note", None)
    assert_multiplies(sch, 2, 3, 4)


def draw(seed):
    sch = Schedule(matmul(360, 2, 2), seed=seed)
    i = sch.get_loops("C")[0]
    tile = [sch.get(factor) for factor in sch.sample_perfect_tile(i, 3, max_innermost_factor=8)]
    return (*tile, sch.get(sch.sample_categorical([4, 8, 16], [0.5, 0, 0.5])), sch.fork_seed())


def test_samples_follow_the_seed_and_their_limits():
    draws = [draw(seed) for seed in range(30)]
    assert draws[:3] == [draw(seed) for seed in range(3)]
    assert len({drawn[:3] for drawn in draws}) > 15
    assert all(math.prod(drawn[:3]) == 360 and drawn[2] <= 8 for drawn in draws)
    assert {drawn[3] for drawn in draws} == {4, 16}


def test_a_replay_repeats_the_decisions():
    sch = Schedule(matmul(12, 2, 3))
    i = sch.get_loops("C")[0]
    sch.split(i, sch.sample_perfect_tile(i, 3))
    assert_multiplies(sch, 12, 2, 3)


def test_bad_samples():
    sch = Schedule(matmul(12, 2, 3))
    i = sch.get_loops("C")[0]
    assert_refused(sch, "does not divide", "sample_perfect_tile", i, 2, decision=[2, 5])
    assert_refused(sch, "a list of 2 factors", "sample_perfect_tile", i, 2, decision=[12])
    assert_refused(sch, "2 weights", "sample_categorical", [1, 2], [1.0])
    assert_refused(sch, "2 weights", "sample_categorical", [1, 2], [math.nan, 1])
    assert_refused(sch, "an index below 2", "sample_categorical", [1, 2], [1, 1], decision=2)


def test_a_tile_of_a_symbolic_extent_leaves_the_rest_outside():
    sch = Schedule(symbolic_matmul())
    i = sch.get_loops("C")[0]
    assert list(map(sch.get, sch.sample_perfect_tile(i, 3))) == [-1, 1, 1]
    _, inner = sch.split(i, sch.sample_perfect_tile(i, 2, decision=[-1, 4]))
    assert sch.get(inner).extent == 4
    Trace.from_python(str(sch.trace)).apply_to_schedule(again := Schedule(symbolic_matmul()))
    assert again.func.script() == sch.func.script()


def test_every_sampled_location_is_accepted():
    outcomes = set()
    for seed in range(16):
        sch = Schedule(chain(2, 3), seed=seed)
        sch.compute_at("B", sch.sample_compute_location("B"))
        assert_computes(sch, [numbers(2, 3)], numbers(2, 3) * 2 + 1)
        outcomes.add(sch.func.script())
    assert len(outcomes) == 4
    sch = Schedule(chain(2, 3))
    assert_refused(sch, r"decisions \[-2, -1, 0, 1\]", "sample_compute_location", "B", 2)
    root = sch.sample_compute_location("B", decision=-1)
    assert_refused(sch, "is no loop", "unroll", root)
    sch.compute_at("B", root)
    assert_structural_equal(sch.func, chain(2, 3))


def test_show(capsys):
    sch = Schedule(chain(1, 1))
    sch.get_block("B")
    sch.show()
    assert capsys.readouterr().out == f"{sch.mod}\n{sch.trace}\n"


def test_the_grammar_is_not_loaded_until_a_trace_is_read():
    check = "import sys, looptir.schedule; assert 'lark' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_nest_too_deep_for_python_is_refused():
    sch = Schedule(matmul(4, 4, 4))
    assert_refused(sch, "nest too deeply", "split", sch.get_loops("C")[0], [None, *[1] * 1100])
