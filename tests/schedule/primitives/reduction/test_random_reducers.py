"""Random combiners, most of them not associative. What a step accepts must keep its result."""

import random
from collections import Counter

import numpy as np

import looptir as lt
from looptir import te, tir
from tests.support.reducers import INF, reduced

ROWS, LENGTH = 24, 6
STEPS = {
    "parts": lambda sch, outer, inner: sch.rfactor(outer, 0),
    "interleaved parts": lambda sch, outer, inner: sch.rfactor(inner, 1),
    "reorder": lambda sch, outer, inner: sch.reorder(inner, outer),
}


def draw_condition(rng, a, b, depth=1):
    if depth and rng.random() < 0.4:
        parts = (draw_condition(rng, a, b, depth - 1) for _ in "ab")
        return rng.choice([te.all, te.any])(*parts)
    place = rng.choice([0, 0, len(a) - 1])
    x, y = rng.choice([(a[place], b[place])] * 4 + [(a[place], 0), (b[place], 1)])
    test = rng.choice([x < y, x <= y, x > y, x >= y, x == y, x != y, te.isnan(x)])
    return tir.Not(test) if rng.random() < 0.2 else test


def draw_combiner(rng, a, b):
    shared = draw_condition(rng, a, b)

    def value(place):
        x, y = rng.sample([a[place], b[place]], 2)
        return rng.choice(
            [
                te.if_then_else(shared, x, y),
                te.if_then_else(draw_condition(rng, a, b), x, y),
                te.if_then_else(shared, x + y, rng.choice([x, y])),
                rng.choice([te.max, te.min])(x, y),
                te.max(te.min(a[0], b[0]), te.max(x, y)),
                x + y + rng.choice([x * y, a[0] * b[0], 1]),
                x * b[0] + y,
            ]
        )

    if rng.random() < 0.5:
        return tuple(te.if_then_else(shared, y, x) for x, y in zip(a, b, strict=True))
    return tuple(map(value, range(len(a))))


def try_seed(seed, accepted):
    rng, count = random.Random(seed), 1 + bool(seed % 4)
    dtype = rng.choice(["float32", "float32", "int32"])
    specials = [INF, -INF, np.nan] * (dtype == "float32")
    start = [rng.choice([0, 1, -2, *specials]) for _ in range(count)]

    def terms(x, k):
        return (x, (k * 5 % 4 - 1).astype(dtype))[:count]

    func = reduced(lambda a, b: draw_combiner(rng, a, b), start, terms, ROWS, LENGTH, dtype)
    text = func.script()
    if any(sign in text.partition("T.init")[2].replace("v_k * 5", "") for sign in "+*"):
        specials = []  # Sums of infinities depend on their order.
        if not np.isfinite(start).all():
            return
    x = np.random.default_rng(seed).choice([-2, -1, 0, 1, 2] * 2 + specials, (ROWS, LENGTH))

    def results(program):
        outputs = np.zeros((count, ROWS), dtype)
        lt.interpret(program, x.astype(dtype), *outputs)
        return outputs

    for name, step in STEPS.items():
        sch = lt.Schedule(func)
        try:
            step(sch, *sch.split(sch.get_loops("R")[1], [4, 2] if seed % 2 else [2, 4]))
        except lt.ScheduleError:
            accepted["none"] += 1
        else:
            accepted[name] += 1
            np.testing.assert_array_equal(results(sch.func), results(func), f"{seed} {name}{text}")


def test_accepted_steps_keep_the_result():
    accepted = Counter()
    for seed in range(60):
        try_seed(seed, accepted)
    assert all(accepted[name] >= 5 for name in (*STEPS, "none"))
