"""Random schedules of random programs: `python -m tests.support.fuzz --seeds 0:1000 --jobs 4`."""

import argparse
import sys
from functools import partial

from tests.support.fuzz.campaign import add_options, run_campaign
from tests.support.fuzz.run import Tally, try_seed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support.fuzz", description=__doc__)
    add_options(parser)
    parser.add_argument(
        "--verbose", action="store_true", help="show each fault's trace and scripts"
    )
    options = parser.parse_args()
    return run_campaign(options, Tally, partial(try_seed, verbose=options.verbose))


if __name__ == "__main__":
    sys.exit(main())
