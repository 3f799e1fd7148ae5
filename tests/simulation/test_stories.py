import os
import subprocess
import sys

import pytest

from tests.simulation.stories import STORIES, how_to_rerun
from tests.simulation.world import play
from tests.support.build import PROJECT

SEEDS = dict.fromkeys(STORIES, 10) | {"exchanges": 30, "shovels": 50, "queues": 20}
SEEDS |= {"slow": 20, "receiver": 60, "sender": 40, "both": 20, "either": 60, "settings": 20, "copies": 20}
SEEDS_PER_TEST = 10


@pytest.mark.parametrize(
    ("story", "first_seed"),
    [
        pytest.param(story, first, marks=[pytest.mark.slow] if first else [])
        for story in STORIES
        for first in range(0, SEEDS[story], SEEDS_PER_TEST)
    ],
)
def test_the_promises_hold(story, first_seed):
    for seed in range(first_seed, first_seed + SEEDS_PER_TEST):
        if (error := play(STORIES[story], seed)[1]) is not None:
            raise AssertionError(f"seed {seed} failed; for its history, run: {how_to_rerun(story, seed)}") from error


def test_a_seed_gives_the_same_run_in_another_process():
    history, _ = play(STORIES["retained"], 1)
    command = [sys.executable, *how_to_rerun("retained", 1).split()[1:]]
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    rerun = subprocess.run(command, cwd=PROJECT, env=environment, capture_output=True, text=True)
    assert rerun.stdout.splitlines() == history, rerun.stderr
    assert any("is down" in line for line in history)
