"""Random Hopper schedules: `python -m tests.support.fuzz.hopper --seeds 0:200 [--gpu]`.

Random steps alone never add up to a tile that TMA or wgmma could take. So each seed starts from a
working schedule of a fused product, with random tiles, and then takes random steps. What builds
must agree with the unscheduled program on the CPU.
"""

import contextlib
import random
import sys
import traceback
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

import looptir as lt
from examples.gemm.with_wgmma import WgmmaConfig
from examples.operators.fusion import schedule_gemm
from looptir import te
from tests.support.backends import build
from tests.support.fuzz.campaign import run_built_campaign
from tests.support.fuzz.steps import DRAWS, Chooser, NothingToChoose
from tests.support.gemms import E4M3, small_integers
from tests.support.schedules import assert_well_formed


class _Chain:
    """A product, and what comes before and after it."""

    def __init__(self, rng):
        self.rng, self.inputs, self.producers, self.consumers = rng, [], [], []
        self.dtype = rng.choice(["float16", "float16", "bfloat16", E4M3, "int8"])
        total = "int32" if self.dtype == "int8" else "float32"
        m, n, k = (8 * rng.randint(1, 24), 16 * rng.randint(1, 12), 16 * rng.randint(1, 14))
        a, b, r = self.operand(m, k), self.operand(n, k), te.reduce_axis((0, k), "k")
        self.result = te.compute(
            (m, n),
            lambda i, j: te.sum(a[i, r].astype(total) * b[j, r].astype(total), axis=r),
            "product",
        )
        for _ in range(rng.randrange(4)):
            shape, element = self.consumer(self.result)
            self.result = self.stage(shape, element, self.consumers)

    def input(self, shape, dtype):
        self.inputs.append(te.placeholder(shape, dtype, f"P{len(self.inputs)}"))
        return self.inputs[-1]

    def stage(self, shape, element, names):
        names.append(f"X{len(self.producers) + len(self.consumers)}")
        return te.compute(shape, element, names[-1])

    def operand(self, rows, k):
        kind = self.rng.choice(["plain", "plain", "plain", "transposed", "shifted"])
        if kind == "plain" or self.dtype in (E4M3, "int8"):
            return self.input((rows, k), self.dtype)
        if kind == "transposed":
            raw = self.input((k, rows), self.dtype)
            return self.stage((rows, k), lambda i, j: raw[j, i], self.producers)
        raw, shift = self.input((rows, k), self.dtype), self.input((k,), self.dtype)
        return self.stage((rows, k), lambda i, j: raw[i, j] + shift[j], self.producers)

    def consumer(self, x):
        shape, rng = [int(size) for size in x.shape], self.rng
        kind = rng.choice(["bias", "residual", "relu", "cast", "permute", "permute", "split"])
        if kind == "bias":
            axis = rng.randrange(len(shape))
            bias = self.input((shape[axis],), "float16")
            return shape, lambda *at: x[at] + bias[at[axis]]
        if kind == "residual":
            residual = self.input(shape, "float16")
            return shape, lambda *at: x[at] + residual[at]
        if kind == "permute":
            order = rng.sample(range(len(shape)), len(shape))
            source = [order.index(axis) for axis in range(len(shape))]
            return [shape[n] for n in order], lambda *at: x[tuple(at[n] for n in source)]
        if kind == "split":
            part = rng.choice([n for n in (1, 8, 16, 32, 64) if shape[-1] % n == 0][-2:])
            parts = [*shape[:-1], shape[-1] // part, part]
            return parts, lambda *at: x[(*at[:-2], at[-2] * part + at[-1])]
        if kind == "cast":
            return shape, lambda *at: x[at].astype("float16")
        return shape, lambda *at: te.max(x[at], 0)


def _config(rng):
    warpgroups, turns = rng.choice([(1, False), (2, False), (2, True)])
    return WgmmaConfig(
        rows=64 * (1 if turns else warpgroups),
        columns=rng.choice([64, 64, 128]),
        stages=rng.randint(1, 3),
        warpgroups=warpgroups,
        cluster=rng.choice([(1, 1), (1, 1), (2, 1), (1, 2)]),
        turns=turns,
        group=rng.randint(1, 3),
        panels=rng.randint(1, 3),
    )


def _fold_producer(sch, name, rng):
    try:
        sch.compute_inline(name)
    except lt.ScheduleError as refusal:
        staged = str(refusal).partition('"product_update_o", "')[2].partition('"')[0]
        is_left = sch.get(sch.get_block("product_update_o")).reads[1].buffer.name == staged
        scope = rng.choice(["fragment", "shared"]) if is_left else "shared"
        step = sch.cache_read("product_update_o", staged, scope)
        if scope == "shared":
            sch.set_layout(step, ("write", 0), lt.layout.swizzle(128))
        sch.distribute(sch.get_loops(step)[-2])
        sch.compute_inline(name)


@dataclass
class Runs:
    target: str = "cuda-sim"
    verbose: bool = False
    ends: Counter = field(default_factory=Counter)
    steps: Counter = field(default_factory=Counter)

    def run(self, seed):
        rng = random.Random(f"hopper {seed}")
        chain = _Chain(rng)
        func = te.create_prim_func([*chain.inputs, chain.result])
        sch = lt.Schedule(func, seed=seed)
        try:
            schedule_gemm(sch, sch.get_block("product"), _config(rng), rng.choice([2, 4]))
            for name in chain.consumers:
                sch.reverse_compute_inline(name)
            for name in chain.producers:
                _fold_producer(sch, name, rng)
            self.take_random_steps(sch, rng)
            assert_well_formed(sch.func)
            mod = build(sch, self.target)
        except (lt.ScheduleError, lt.BuildError) as refusal:
            assert "error:" not in str(refusal), refusal  # A compiler's complaint is a fault.
            self.ends[type(refusal).__name__] += 1
            if self.verbose:
                print(f"seed {seed}: {refusal}", flush=True)
            return
        np.testing.assert_array_equal(_result(mod, func), _result(lt.build(func, "c"), func))
        self.ends["agreed"] += 1

    def take_random_steps(self, sch, rng):
        chooser = Chooser(sch, rng)
        names = [name for name in DRAWS if name != "parallel"]  # No GPU builds that.
        for name in rng.choices(names, k=rng.choice([0, 2, 6])):
            with contextlib.suppress(NothingToChoose):
                arguments, before = DRAWS[name][1](chooser), sch.mod
                try:
                    getattr(sch, name)(*arguments)
                except lt.LooptirError:
                    assert sch.mod is before, f"a refused {name} left a mark"
                self.steps["changed nothing" if sch.mod is before else "changed it"] += 1

    def __str__(self):
        steps = [f"{count:>6}  random steps {what}" for what, count in self.steps.items()]
        return "\n".join([*steps, *(f"{count:>6}  {end}" for end, count in self.ends.items())])


def _result(mod, func):
    shapes = [[int(size) for size in buffer.shape] for buffer in func.buffers]
    arrays = [small_integers(shapes[n], str(b.dtype), n) for n, b in enumerate(func.buffers)]
    mod(*arrays)
    return arrays[-1]


def try_seed(seed, runs):
    """The text of this seed's fault, or None."""
    try:
        runs.run(seed)
    except Exception as error:
        headline = str(error).strip().partition("\n")[0]
        details = "\n" + traceback.format_exc() if runs.verbose else ""
        return f"seed {seed}: {type(error).__name__}: {headline}{details}"
    return None


if __name__ == "__main__":
    sys.exit(run_built_campaign(__doc__, Runs, try_seed))
