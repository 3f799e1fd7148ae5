"""Each delivery rule is needed, and the simulation notices when it is missing."""

import pytest

from tests.simulation.loop import Broken
from tests.simulation.omissions import OMISSIONS
from tests.simulation.stories import STORIES
from tests.simulation.world import play

SEEDS_TO_TRY = 500


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", OMISSIONS)
def test_the_simulation_fails_if(name, monkeypatch):
    omission = OMISSIONS[name]
    omission.apply(monkeypatch)
    for seed in (omission.likely_seed, *range(SEEDS_TO_TRY)):
        error = play(STORIES[omission.story], seed)[1]
        if isinstance(error, Broken) and error.kind in omission.harms:
            return
    pytest.fail(f"none of {SEEDS_TO_TRY} seeds of `{omission.story}` showed {' or '.join(omission.harms)}")
