"""Random programs race in the simulator exactly when a check of every pair of accesses says so."""

import itertools
import random

import numpy as np

from looptir.ir.errors import SimulationError
from looptir.target.simulator import compile_simulation
from tests.support.cuda_kernels import TestKernel

THREADS, STEPS = 96, 10
READ, WRITE, SYNC_WARP, SYNC_TWO_WARPS, SYNC_BLOCK = range(5)

# A step is (action, first thread, threads, offset, bytes). Each writes a value of its own.
INTERPRETER = f"""
  if (t == 0) for (int i = 0; i < 32; i += 16) copy_vector<16>(&S[i], zeros);
  sync_threads();
  for (int step = 0; step < {STEPS}; ++step) {{
    const int* s = &program[5 * step];
    if (t < s[1] || t >= s[1] + s[2]) continue;
    alignas(16) unsigned char value[16];
    for (int i = 0; i < 16; ++i) value[i] = step + 1;
    void *to = value, *from = &S[s[3]];
    if (s[0] == {WRITE}) to = from, from = value;
    if (s[0] == {SYNC_WARP}) sync_warp();
    else if (s[0] == {SYNC_TWO_WARPS}) named_barrier<64>(1 + step);
    else if (s[0] == {SYNC_BLOCK}) sync_threads();
    else if (s[4] == 2) copy_vector<2>(to, from);
    else if (s[4] == 4) copy_vector<4>(to, from);
    else copy_vector<16>(to, from);
  }}"""


def random_step(rng):
    action = rng.choices(range(5), [4, 2, 2, 3, 2])[0]
    if action >= SYNC_WARP:
        count = 32 * (action - SYNC_WARP + 1)
        return action, rng.randrange(0, THREADS - count + 1, 32), count, 0, 0
    count = 1 if action == WRITE else rng.choice([1, 32, 64, 96])
    size = rng.choice([2, 4, 16])
    return (
        action,
        rng.randrange(0, THREADS - count + 1, 16),
        count,
        rng.randrange(0, 32, size),
        size,
    )


def has_race(program):
    done = [set() for _ in range(THREADS)]  # the accesses that each thread knows to be over
    accesses = []
    for step, (action, first, count, offset, size) in enumerate(program):
        threads = range(first, first + count)
        if action >= SYNC_WARP:
            known = set().union(*(done[thread] for thread in threads))
            for thread in threads:
                done[thread] = set(known)
            continue
        for thread, (key, kind, start, end) in itertools.product(threads, accesses):
            collides = WRITE in (action, kind) and start < offset + size and offset < end
            if collides and key not in done[thread]:
                return True
        for thread in threads:
            accesses.append(((step, thread), action, offset, offset + size))
            done[thread].add((step, thread))
    return False


def test_races_are_found_exactly():
    program = np.zeros((STEPS, 5), "int32")
    zeros = np.zeros(16, "uint8")
    kernel = TestKernel(INTERPRETER, THREADS, shared={"S": ("uint8", 32)})
    source, launch = kernel.prepare(program=program, zeros=zeros)
    simulation = compile_simulation(source)
    verdicts = []
    for seed in range(150):
        rng = random.Random(seed)
        program[:] = steps = [random_step(rng) for _ in range(STEPS)]
        try:
            simulation.run(launch)
            raced = False
        except SimulationError as error:
            assert str(error).startswith("race"), error
            raced = True
        assert raced == has_race(steps), f"seed {seed}: {steps}"
        verdicts.append(raced)
    assert 30 < sum(verdicts) < 120
