"""Prints the history of one run, or tries a range of seeds and prints those that fail."""

import argparse
import sys
import traceback

from tests.simulation.stories import STORIES, how_to_rerun
from tests.simulation.world import play


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("story", choices=STORIES)
    parser.add_argument("seed", type=int)
    parser.add_argument("last_seed", type=int, nargs="?")
    asked = parser.parse_args()
    if asked.last_seed is None:
        history, error = play(STORIES[asked.story], asked.seed)
        print(*history, sep="\n", flush=True)
        if error is not None:
            traceback.print_exception(error)
        return error is not None
    seeds, failures = range(asked.seed, asked.last_seed + 1), 0
    for seed in seeds:
        if (error := play(STORIES[asked.story], seed)[1]) is not None:
            failures += 1
            print(f"{how_to_rerun(asked.story, seed)}  # {error!r}", flush=True)
    print(f"{asked.story}: {failures} of {len(seeds)} seeds failed")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
