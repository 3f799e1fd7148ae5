"""How many starts of a sender may lie between a message's arrival there and a restore that brings it back."""

import pytest

from adapters.site import receipts, settlement
from tests.simulation.turns import Pair
from tests.simulation.world import play


def starts(kind, before, after):
    """So many before the backup, with the first message still waiting, and so many after it."""

    async def story(world):
        pair = Pair(world, kind)
        for limit in ("_RECEIPTS_ALONG", "_RECEIPTS_NOW", "_RECEIPTS_UNCOVERED"):
            world.shrink(settlement, limit, 1)
        world.shrink(receipts, "MOST_UNCOVERED", 0)  # so that only floors speak for a message
        await pair.start()
        backup = await pair.back_up_with((0, "home"), outage=3600)
        for _ in range(before):
            pair.sender.crash()
            await world.until(lambda: pair.sender.is_up, "it does not start")
            backup = await pair.back_up_with((0, "home"), outage=3600)
        pair.part(0)
        await pair.deliver(1)
        for _ in range(after):
            pair.sender.crash()
            await world.settle()
            await pair.deliver(1)
        await pair.restore(pair.sender, backup)
        await pair.judge()

    return story


@pytest.mark.parametrize("kind", ["buffer", "stream"])
@pytest.mark.parametrize(("before", "after"), [(30, 0), (15, 15), (0, 30)])
def test_after_30_starts_nothing_is_repeated(kind, before, after):
    assert play(starts(kind, before, after), 1)[1] is None


@pytest.mark.parametrize(("before", "after"), [(31, 0), (0, 32)])
def test_after_more_a_message_is_repeated(before, after):
    assert play(starts("buffer", before, after), 1)[1].kind == "repeat"
