"""Random schedules, compiled: `python -m tests.support.fuzz.compiled --seeds 0:1000 [--gpu]`.

Each must agree with the interpreter on "c" as it stands, and on a GPU after a random mapping.
"""

import random
import re
import sys
import traceback
from collections import Counter
from dataclasses import dataclass, field

import looptir as lt
from tests.support.fuzz.campaign import run_built_campaign
from tests.support.fuzz.mapping import map_to_gpu, unmapped
from tests.support.fuzz.run import Fault, Tally, run_seed

# Why a build may be refused. Any other BuildError, a compiler's for one, is a fault.
CAUSES = {
    "no loop is bound": "no loop of this nest is bound",
    "a CPU loop on a GPU": "which means CPU threads",
    "two extents for one axis": "has extent .* but|one number of threads|both bound to",
    "an extent unknown at the launch": "is not known at the launch",
    "work outside the grid": "runs in the kernel but outside",
    "past a limit of the hardware": "and the limit",
    "a symbolic size on chip": "its size must be a constant|partial result for every",
    "a symbolic extent to unroll": "constant extent",
    "on-chip memory between kernels": "ends with its kernel",
    "on-chip memory between blocks": "no two thread blocks share",
    "registers between threads": "another thread|outlives the iteration|would share it",
    "iterations that are not apart": "run side by side|binds .* again",
    "a barrier that some skip": "some may never arrive",
    "a pipeline that does not fit": "pipeline|stage|cp.async",
    "an atomic in a distributed nest": "an atomic needs to know its thread",
    "a swizzle with padding": "both a swizzle and",
}


@dataclass
class Builds:
    """Runs as a final check of `run_seed`."""

    gpu: str = "cuda-sim"
    verbose: bool = False
    agreed: Counter = field(default_factory=Counter)
    refused: Counter = field(default_factory=Counter)

    def run(self, seed):
        run_seed(seed, Tally(), [lambda outcome: self.check(outcome, seed)])

    def check(self, outcome, seed):
        rng, func = random.Random(f"mapping {seed}"), outcome.sch.func
        self.compare(outcome, func, "c", "c", seed)
        if "thread_binding" in func.script():
            self.compare(outcome, func, self.gpu, "as drawn", seed)
        # Random steps leave few nests that can still be tiled, so half start from the program.
        mapped = map_to_gpu(unmapped(rng.choice([func, outcome.program.func])), rng).func
        self.compare(outcome, mapped, self.gpu, "mapped", seed)

    def compare(self, outcome, func, target, label, seed):
        try:
            try:
                mod = lt.build(func, target=target)
            except lt.BuildError as error:
                cause = _cause(error)
                self.refused[label, cause] += 1
                if self.verbose and label != "as drawn":
                    print(f"seed {seed}, {label}, refused for {cause}: {error}\n{func}", flush=True)
                return
            outcome.assert_agrees(mod)
        except Exception as error:
            error.add_note(f"{label}:\n{func.script()}")
            raise
        self.agreed[label] += 1

    def __str__(self):
        rows = [f"{count:>6}  {label}: agreed" for label, count in self.agreed.items()]
        for (label, cause), count in sorted(self.refused.items()):
            rows.append(f"{count:>6}  {label}: refused for {cause}")
        return "\n".join(rows)


def _cause(error):
    why = " ".join(str(error).rpartition("why:")[2].partition("instead:")[0].split())
    for cause, pattern in CAUSES.items():
        if re.search(pattern, why[:400]):
            return cause
    raise error


def try_seed(seed, builds):
    """The text of this seed's fault, or None."""
    try:
        builds.run(seed)
    except Fault as fault:
        cause = fault.__cause__
        headline = str(cause).strip().partition("\n")[0]
        details = "\n" + "".join(traceback.format_exception(cause)) if builds.verbose else ""
        return f"seed {seed}: {type(cause).__name__}: {headline}{details}"
    return None


if __name__ == "__main__":
    sys.exit(run_built_campaign(__doc__, Builds, try_seed))
