"""Random work in registers: `python -m tests.support.fuzz.registers --seeds 0:200 [--gpu]`.

An even seed reduces a fragment, and must agree exactly with the interpreter. An odd one is an
online softmax in a pipeline with random stages, and must agree with NumPy. Both take random steps.
"""

import contextlib
import math
import random
import sys
from dataclasses import dataclass

import numpy as np

import looptir as lt
from tests.support.backends import build
from tests.support.block_motion import nest, schedule
from tests.support.fuzz import hopper
from tests.support.fuzz.campaign import run_built_campaign
from tests.support.gemms import small_integers
from tests.support.online_softmax import Softmax
from tests.support.schedules import assert_well_formed

# Each update of `{r}` by `{x}`, with the dtypes in which any order gives the same result.
_NUMBERS = ("float32", "float32", "float64", "float16", "int32", "int64", "int16")
_UPDATES = {
    "{r} + {x}": _NUMBERS,
    "{r} - {x}": _NUMBERS,
    "{x} * {x} + {r}": ("float32", "int32", "uint8"),
    "{r} + {x} if {x} > 0 else {r}": _NUMBERS,
    "T.max({r}, {x})": (*_NUMBERS, "bfloat16", "int8"),
    "T.min({x}, {r})": (*_NUMBERS, "bfloat16", "uint8"),
    "T.max({r}, {x} * 0.3)": ("float32",),
    "T.min({r}, {x} * -0.3)": ("float32",),
    "T.max({r}, {x} * 0.5 if vj <= vi else T.float32('-inf'))": ("float32",),
    "{r} * ({x} | 1)": ("int32", "int64"),
    "{r} ^ {x}": ("int32", "uint8"),
    "{r} & {x}": ("int32", "int16"),
    "{r} | {x}": ("int32", "int8"),
    "{r} and {x}": ("bool",),
    "{r} or {x}": ("bool",),
}
_GUARDS = (None, None, None, "j <= i", "j > i", "i < 5", "j < 5 and i < 7", "(i + j) % 3 == 0")


def _layout(rng, threads):
    """Bits of the thread's number and of the register's, each along a row, a column or neither."""
    axes = [rng.choice([-1, -1, -2, -2, 0]) for _ in range(threads.bit_length() - 1)]
    count = len(axes)
    axes += rng.choices([-1, -2], k=rng.randint(1, 2))
    modes, covered = {}, {-1: 1, -2: 1, 0: 0}
    for place in rng.sample(range(len(axes)), len(axes)):
        modes[place] = (2, axes[place] or -1, covered[axes[place]])
        covered[axes[place]] *= 2
    ordered = [modes[place] for place in range(len(axes))]
    return lt.layout.fragment(ordered[:count], ordered[count:])


def reductions(rng):
    """A tile X, reduced into R. C is then R, or X with R's element of its row or column."""
    source = rng.choice(["mma", "wgmma", "copy", "copy"])
    m, n = {"mma": (16, 16), "wgmma": (64, 16)}.get(source) or rng.choices([8, 13, 16, 24], k=2)
    grid, x = {"b": 2, "i": m, "j": n}, "X[vb, vi, vj]"
    first = nest("X", grid, f"{x} = A[vb, vi, vj]")
    if source != "copy":
        product = f"{x} += T.float32(A[vb, vi, vk]) * T.float32(B[vb, vj, vk])"
        first = nest("X", grid | {"k": 16}, product, "SSSR", f"{x} = 0.0")
    update = rng.choice(list(_UPDATES))
    dtype, kinds = rng.choice(_UPDATES[update]), rng.choice(["SSR", "SSR", "SRS", "SRR"])
    kept = [axis for axis, kind in zip(grid, kinds, strict=True) if kind == "S"]
    r, start = f"R[{', '.join('v' + axis for axis in kept)}]", rng.randrange(3)
    term = f"({x} > 2)" if dtype == "bool" else f'(T.int32({x}) % 4).astype("{dtype}")'
    body, guard = f"{r} = {update.format(r=r, x=term)}", rng.choice(_GUARDS)
    init, spatial = f"{r} = {start}", {axis: grid[axis] for axis in kept}
    second = [nest("R", grid, body, kinds, init, guard)]
    if guard or rng.random() < 0.3:
        second = [nest("start", spatial, init), nest("R", grid, body, kinds, None, guard)]
    result, last = tuple(grid.values()), nest("C", grid, f"C[vb, vi, vj] = {x} - T.float32({r})")
    if rng.random() < 0.4:
        result, last = tuple(spatial.values()), nest("C", spatial, f"C{r[1:]} = {r}")
    operands = {"A": ((2, m, 24), "float16"), "B": ((2, n, 16), "float16")}
    temporaries = {"X": tuple(grid.values()), "R": (tuple(spatial.values()), dtype)}
    sch = schedule(operands | {"C": result}, temporaries, first, *second, last)
    plain = sch.func

    group = sch.merge(*(sch.get_loops(b)[0] for b in sch.get_child_blocks(sch.get_block("root"))))
    threads = 128 if source == "wgmma" or (source == "copy" and rng.random() < 0.2) else 32
    sch.bind(group, "warp" if threads == 32 else "warpgroup")
    sch.set_scope("X", 0, "fragment")
    if source == "copy":
        sch.set_layout("X", ("write", 0), _layout(rng, threads))
    else:
        for operand in "AB":
            copy = sch.cache_read("X", operand, "fragment" if source == "mma" else "shared")
            sch.compute_at(copy, group)
            sch.distribute(sch.get_loops(copy)[1])
            if source == "wgmma":
                sch.set_layout(copy, ("write", 0), lt.layout.swizzle(32))
        tile = sch.get_loops("X")[1]
        sch.decompose_reduction("X", tile)
        sch.tensorize(tile, source)
    if scope := rng.choice(["fragment", "fragment", "fragment", "shared", "local", None]):
        sch.set_scope("R", 0, scope)
    loops = sch.get_loops("R")[1:]
    if rng.random() < 0.4:
        place = rng.randrange(2)
        loops[place : place + 1] = sch.split(loops[place], [None, rng.choice([2, 4, 8])])
    if rng.random() < 0.4:
        sch.reorder(*rng.sample(loops, len(loops)))
    if rng.random() < 0.3:
        sch.annotate(group, "fast_math", 1)

    def check(mod):
        actual, expected = (
            [
                small_integers(tuple(map(int, x.shape)), x.dtype, n)
                for n, x in enumerate(plain.params)
            ]
            for _ in range(2)
        )
        mod(*actual)
        lt.interpret(plain, *expected)
        np.testing.assert_array_equal(actual[-1], expected[-1])

    return sch, check


def pipelines(rng):
    softmax = Softmax(
        steps=rng.choice([0, 1, 2, 3, 4, 5, "n", "n"]),
        depth=rng.randint(1, 3),
        warpgroups=rng.choice([1, 2, 2, 2, 3]),
        cluster=rng.choice([1, 1, 2]),
        tiles=rng.choice([1, 2]),
        values=rng.choice("VVVK"),
        scale=rng.choice([0.25, 0.3, 0.3, 1.0, 3e3, 1e7, 1e30]),
        mask=rng.choice(
            ["", "j <= i", "j > i", "j > i + 40", "j <= i and i - j < 20", "(i + j) % 3 > 0"]
        ),
        masked=rng.choice([-math.inf, -math.inf, -1e9, float(np.finfo("float32").min)]),
        cap=rng.choice([0, 0, 0, 5, 100]),
        threshold=rng.choice([0, 0, 5]),
    )
    sch = softmax.schedule()
    group, step = sch.get_loops("logits")[-4:-2]
    if rng.random() < 0.25:  # Barriers and fences then join the waits and the turns.
        sch.set_scope("weights", 0, "shared")
        sch.set_layout("weights", ("write", 0), lt.layout.swizzle(64))
    if softmax.mask and rng.random() < 0.7:
        with contextlib.suppress(lt.ScheduleError):
            sch.narrow(step)
    how = rng.choice(["none", "rotate", "stages", "stages"])
    if how == "rotate":
        sch.rotate("values", rng.choice(["scores", "scores", "max", "exp"]))
    if how == "stages":
        cuts = rng.choices(range(3, len(softmax.blocks)), k=rng.randint(1, 2))
        stages = [sum(place >= cut for cut in cuts) for place in range(len(softmax.blocks))]
        # Stages interleave, each in its own order. Half the time, a later one goes first.
        turns = rng.choice([rng.sample(stages, len(stages)), stages, stages[::-1]])
        order = sorted(range(len(stages)), key=turns.__getitem__)
        sch.annotate(step, "software_pipeline_stage", stages)
        sch.annotate(step, "software_pipeline_order", order)
    if softmax.warpgroups > 1 and rng.random() < 0.5:
        sch.ping_pong(step)
    if rng.random() < 0.7:
        sch.annotate(group, "fast_math", 1)
    return sch, softmax.check


@dataclass
class Runs(hopper.Runs):
    def run(self, seed):
        rng, draw = random.Random(f"registers {seed}"), (reductions, pipelines)[seed % 2]
        try:
            sch, check = draw(rng)
            self.take_random_steps(sch, rng)
            assert_well_formed(sch.func)
            mod = build(sch, self.target)
        except (lt.ScheduleError, lt.BuildError) as refusal:
            assert "error:" not in str(refusal), refusal  # A compiler's complaint is a fault.
            self.ends[f"{draw.__name__}: {type(refusal).__name__}"] += 1
            if self.verbose:
                print(f"seed {seed}: {refusal}", flush=True)
            return
        check(mod)
        self.ends[f"{draw.__name__}: agreed"] += 1


if __name__ == "__main__":
    sys.exit(run_built_campaign(__doc__, Runs, hopper.try_seed))
