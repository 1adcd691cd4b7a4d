"""Attention variants, auto-scheduled: `python -m tests.support.fuzz.attention --seeds 0:100`.

Each must schedule, build and be as accurate as the unfused program. The tally says how many were
fused, and how many ran on tensor cores.
"""

import argparse
import math
import random
import sys
import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

import looptir as lt
from looptir.ir import scalar, visit
from tests.support.attention import check_values, draw
from tests.support.fuzz.campaign import add_options, run_campaign

LONG = 8192


@dataclass(frozen=True)
class Outcome:
    fused: bool
    tensor_cores: bool
    seconds: float  # to schedule and lower


def target_for(seed, kind):
    """Plain "cuda-sim" varies. With few SMs, small programs take the paths of large ones."""
    rng = random.Random(seed)
    if kind != "cuda-sim":
        return kind
    arch = rng.choice(["sm_80", "sm_90a", "sm_90a"])
    return f"{kind} -arch={arch} -sm_count={rng.choice([1, 2, 8, 132])}"


def lengthened(variant):
    """As ragged as before."""
    if variant.queries == 1:
        return replace(variant, keys=variant.keys + 64 * LONG)
    return replace(variant, queries=variant.queries + LONG, keys=variant.keys + LONG)


def workspace_counts(variant, lowered):
    """Each workspace buffer's elements, for each score."""
    n, (program,) = variant.extents(), lowered.programs.values()
    for buffer in program.workspace:
        values = {size: getattr(variant, size.name) for size in visit.variables(*buffer.shape)}
        count = math.prod(scalar.evaluate(size, values) for size in buffer.shape)
        yield count / math.prod(n[axis] for axis in "bhij")


def scheduled(variant, target):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lt.TensorCoreWarning)
        warnings.simplefilter("ignore", lt.ParallelismWarning)
        return lt.auto_schedule(variant.func, target)


def check(variant, target):
    check_values(variant, lt.build(scheduled(variant, target), target))


def outcome_of(variant, target, lower_only=False):
    """Short lengths cannot show that a workspace is linear, so long ones are lowered too."""
    long, _, start = lengthened(variant), variant.func, time.process_time()
    lowered = lt.lower(sch := scheduled(variant, target), target)
    seconds = time.process_time() - start
    if not lower_only:
        check_values(variant, lt.build(sch, target))
    fused = 1 not in workspace_counts(variant, lowered)
    if fused:
        at_length = lowered if variant.symbolic else lt.lower(scheduled(long, target), target)
        fused = sum(workspace_counts(long, at_length)) < 0.5
    return Outcome(fused, any(lowered.tensor_cores.values()), seconds)


@dataclass
class Runs:
    options: argparse.Namespace
    kinds: Counter = field(default_factory=Counter)

    def __str__(self):
        return "\n".join(f"{count:>6}  {kind}" for kind, count in sorted(self.kinds.items()))


def try_seed(seed, runs):
    """The text of this seed's fault, or None."""
    options, variant = runs.options, draw(seed)
    if options.only not in str(variant) or (options.forward and variant.backward):
        return None
    target = target_for(seed, options.target)
    try:
        outcome = outcome_of(variant, target, options.lower_only)
    except Exception as error:
        details = "\n" + "".join(traceback.format_exception(error)) if options.verbose else ""
        headline = str(error).strip().partition("\n")[0]
        return f"seed {seed}, {target}: {type(error).__name__}: {headline}\n  {variant}{details}"
    fusion = "fused" if outcome.fused else "NOT FUSED"
    kind = f"{fusion}, {'on' if outcome.tensor_cores else 'off'} tensor cores"
    runs.kinds[f"{'backward' if variant.backward else 'forward'}, {variant.dtype}: {kind}"] += 1
    needs_cores = variant.dtype != "float32" and lt.Target(target).kind != "c"
    if options.verbose or not outcome.fused or needs_cores > outcome.tensor_cores:
        print(f"seed {seed}, {target}: {kind}, {outcome.seconds:.1f} s\n  {variant}", flush=True)
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support.fuzz.attention")
    add_options(parser)
    parser.add_argument(
        "--target", default="cuda-sim", help='such as "c", "cuda" or one with -arch'
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="a part of a variant's text")
    parser.add_argument("--forward", action="store_true", help="leave the backward passes out")
    parser.add_argument("--lower-only", action="store_true", help="neither compile nor run")
    parser.add_argument("--verbose", action="store_true", help="show each seed, and faults in full")
    return run_campaign(options := parser.parse_args(), partial(Runs, options), try_seed)


if __name__ == "__main__":
    sys.exit(main())
