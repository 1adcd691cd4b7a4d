"""Random recurrences, under the rules or random steps: `python -m tests.support.fuzz.scans`."""

import contextlib
import random
import sys
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import looptir as lt
from looptir.auto import candidates
from tests.support.fuzz.campaign import run_built_campaign
from tests.support.fuzz.steps import DRAWS, Chooser, NothingToChoose
from tests.support.scans import assert_same, program

UPDATES = (
    *("{h} + {b}", "{b} - {h}", "T.max({h}, {b})", "{a} * {h} + {b}", "({h} + {b}) * {a}"),
    *("T.min({b} - t, {h})", "{h} * {a}", "{h} + 1", "{b} if {b} > 5 else {h}"),
    *("{b} if {b} > 5 else {h} + {b}", "({h} if {a} > 0 else 2) - {b}", "{h} + {b} * {a} + t % 3"),
    *("{h} + {b} if {a} > 0 else {b} - {h}", "{h} + {b} if {a} > 0 else T.max({h}, {b})"),
    *("T.max({h} + {b}, 0)", "T.abs({h}) - {b}", "{h} + T.min(Y[i, t // 2], 1)", "{h} + Y[i, t]"),
)
OBSERVERS = (
    *("Y[i, t] = h[()]", "Y[i, t] = h[()] * 2 + B[i, t]", "Y[i, t] += h[()]", "L[i] = h[()]"),
    *("Y[i, {n} - 1 - t] = h[()]", "if h[()] > 0: Y[i, t] = t", "Y[i, t // 2] = h[()]"),
)
THREAD_AXES = (["threadIdx.x"], ["threadIdx.y", "threadIdx.x"], ["threadIdx.x", "threadIdx.y"])


@dataclass
class Tally:
    target: str = "cuda-sim"
    verbose: bool = False
    kinds: Counter = field(default_factory=Counter)

    def __str__(self):
        return "\n".join(f"{count:6} {kind}" for kind, count in sorted(self.kinds.items()))


def draw_body(rng):
    update = partial(rng.choice(UPDATES).format, a="A[i, t]", b="B[i, t]")
    start, outer, inner = rng.choice(["0", "B[i, 0]", "L[i]"]), [], "for t in range({n}):"
    if rng.random() < 0.35:
        outer, inner = [f"Y[i, 0] = {start}"] * rng.randrange(2), "for t in range(1, {n}):"
        steps = [f"Y[i, t] = {update(h='Y[i, t - 1]')}"]
        if rng.random() < 0.4:
            inner = "for t in range({n}):"
            steps = [f"Y[i, t] = {update(h='(Y[i, t - 1] if t > 0 else 1)')}"]
        steps += ["L[i] += Y[i, t]"] * (rng.random() < 0.1)
    elif rng.random() < 0.1:
        outer, guards = ["count[()] = 0"], ["", "if A[i, t] > 0: ", "if B[i, t] > 2: "]
        steps = [rng.choice(guards) + "count[()] += 1", rng.choice(guards) + "Y[i, count[()]] = t"]
        inner = "for t in range({n} - 1):"
        rng.shuffle(steps)
    else:
        outer = [f"h[()] = {start}"]
        guard = rng.choice(["", "", "if A[i, t] > 0: ", "if t > 2: "])
        steps = [f"{guard}h[()] = {update(h='h[()]')}", rng.choice(OBSERVERS)]
        rng.shuffle(steps)
    after = ["L[i] = h[()] + 1"] * ("h[()]" in "".join(outer) and rng.random() < 0.3)
    lines = [*outer, inner, *(f"    {step}" for step in steps), *after]
    return "\n    for i in range({m}):" + "".join(f"\n        {line}" for line in lines)


def _random_steps(sch, rng, count):
    chooser = Chooser(sch, rng)
    names = [name for name in DRAWS if name not in ("transform_layout", "parallel")]
    for name in rng.choices(names, [DRAWS[name][0] for name in names], k=count):
        with contextlib.suppress(lt.LooptirError, NothingToChoose):
            getattr(sch, name)(*DRAWS[name][1](chooser))


def _by_hand(func, rng):
    sch = lt.Schedule(func)
    sch.infer_blocks()
    block = sch.infer_scan(rng.choice(sch.get_child_blocks("root")[-2:]))
    if rng.random() < 0.3:
        sch.decompose_scan(sch.split(sch.get_loops(block)[-1], [None, rng.choice([1, 7, 64])])[0])
    *rows, term = sch.get_loops(block)
    axes = rng.choice(THREAD_AXES)
    sizes = [rng.choice([1, 3, 4, 8, 32, 40, 64][: 7 if len(axes) == 1 else 5]) for _ in axes]
    tile, *threads, _ = sch.split(term, [None, *sizes, rng.choice([1, 2, 3])])
    if rng.random() < 0.3:
        sch.compute_at(sch.cache_read(block, 0, "shared"), tile)
    for loop, axis in zip(threads, axes, strict=True):
        sch.bind(loop, axis)
    if rng.random() < 0.5:
        sch.bind(tile, "blockIdx.x")
    sch.bind(rows[-1], rng.choice(["blockIdx.y", "blockIdx.y", "threadIdx.z"]))
    _random_steps(sch, rng, rng.choice([0, 0, 6]))
    return sch


def try_seed(seed, tally):
    rng = random.Random(seed)
    m, n = rng.choice([1, 2, 3]), rng.choice([1, 2, 9, 33, 100, 257, 1200, 2300])
    dtype, body = rng.choice(["float32", "float32", "int32", "int64", "float64"]), draw_body(rng)
    func = program(body, *(x if rng.random() < 0.75 else s for x, s in ((m, "m"), (n, "n"))), dtype)
    way, target = rng.choice(["rules", "by hand", "by hand"]), tally.target
    if way == "rules" and rng.random() < 0.3:
        target = "c"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                if way == "rules":
                    sch = rng.choice(list(candidates(func, target))[:8]).schedule()
                else:
                    sch = _by_hand(func, rng)
                    assert_same(func, partial(lt.interpret, sch.func), m, n, dtype)
                    sch = lt.auto_schedule(sch, target)  # for the nests around the scan
                module = lt.build(sch, target)
            except (lt.ScheduleError, lt.BuildError) as error:
                tally.kinds[f"{way}: refused"] += 1
                if tally.verbose:
                    print(f"seed {seed}: {str(error).partition('why:')[2].strip()[:150]}")
                return None
        assert_same(func, module, m, n, dtype)
    except Exception as error:
        details = f"{body}\n{traceback.format_exc()}" if tally.verbose else ""
        return f"seed {seed}: {type(error).__name__}: {str(error).strip()[:200]}{details}"
    source = module.get_source()
    shared = (
        "look-back" if "take_ticket" in source else "threads" if "_prefix" in source else "other"
    )
    tally.kinds[f"{way}: {shared}"] += 1
    return None


if __name__ == "__main__":
    sys.exit(run_built_campaign(__doc__, Tally, try_seed))
