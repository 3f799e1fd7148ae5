"""A seeded fault run on real processes. See docs/soak.md."""

import argparse
import functools
import logging
import random
import shutil
import sys
import tempfile
from pathlib import Path

from tests.soak.report import report
from tests.soak.run import soak
from tests.support.install import UnavailableError


def _between(kind, low, high):
    def number(text):
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}")
        return kind(text)

    return number


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=_between(float, 0.5, 240), default=20, help="of faults (default: 20)")
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000), help="default: a random one")
    parser.add_argument(
        "--rate", type=_between(int, 1, 200), default=50, help="messages a second on each path (default: 50)"
    )
    parser.add_argument("--keep", action="store_true", help="keep the logs and stores of a run that passes, too")
    parser.add_argument("--forked", action="store_true", help="restart sites quickly, and leave their peaks unjudged")
    options = parser.parse_args()

    logging.disable()  # The client libraries log every broken connection.
    say = functools.partial(print, flush=True)
    folder = Path(tempfile.mkdtemp(prefix="crossdock-soak-"))
    say(f"Seed {options.seed}, {options.minutes:g} min, {options.rate} messages a second on each path, in {folder}")
    try:
        outcome = soak(folder, options.seed, options.minutes * 60, options.rate, say, options.forked)
    except (UnavailableError, AssertionError) as error:
        sys.exit(f"error: the run could not start: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    say("\n" + report(outcome))
    if outcome.failures():
        sys.exit(f"The logs, the stores and faults.log are in {folder}")
    if not options.keep:
        shutil.rmtree(folder)


main()
