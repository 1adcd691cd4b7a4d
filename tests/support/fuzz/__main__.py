"""Random schedules of random programs: `python -m tests.support.fuzz --seeds 0:1000`."""

import argparse
import sys
import traceback

from tests.support.fuzz.run import Fault, Tally, run_seed

# What `--also` can ask for: functions that take a finished `Outcome`, and raise if it is wrong.
FINAL_CHECKS = {}


def seed_range(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end) if end else int(first) + 1)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support.fuzz", description=__doc__)
    parser.add_argument("--seeds", type=seed_range, default=range(100), metavar="A:B")
    parser.add_argument("--also", action="append", default=[], choices=FINAL_CHECKS)
    parser.add_argument(
        "--verbose", action="store_true", help="show each fault's trace and scripts"
    )
    options = parser.parse_args()
    tally, faults = Tally(), 0
    for seed in options.seeds:
        try:
            run_seed(seed, tally, [FINAL_CHECKS[name] for name in options.also])
        except Fault as fault:
            faults += 1
            cause = fault.__cause__
            place = traceback.extract_tb(cause.__traceback__)[-1]
            headline = str(cause).strip().partition("\n")[0]
            print(f"seed {seed}: {type(cause).__name__} in {place.name}: {headline}", flush=True)
            if options.verbose:
                traceback.print_exception(fault, file=sys.stdout)
    print(f"{tally}\n{len(options.seeds)} schedules, {faults} faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
