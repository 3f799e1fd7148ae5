"""The budget for messages follows what the rest of the process takes."""

import pytest

from broker.model.settings import Limits
from broker.runtime.overhead import Overhead
from tests.broker.rig import MIB, message

LIMIT = 128 * MIB


def lasting(size):
    overhead = Overhead()
    for now in (1000, 2000, 3000):
        overhead.note(size, now)
    return overhead


@pytest.mark.parametrize(("taken", "room"), [(50, 38), (72, 16), (96, 16), (104, 8), (120, 4), (500, 4)])
def test_messages_make_way(taken, room):
    assert lasting(taken * MIB).room_for_messages(LIMIT) == room * MIB


def test_the_copies_of_one_commit_do_not_make_a_site_full():
    overhead = lasting(80 * MIB)
    overhead.note(120 * MIB, 3100)
    assert not overhead.is_full(LIMIT) and overhead.room_for_messages(LIMIT) == 16 * MIB
    assert lasting(120 * MIB).is_full(LIMIT)


async def test_a_site_that_is_full_holds_back_backlogs_and_nothing_else(rig):
    rig.limits = Limits(memory=LIMIT, disk_free=0)
    async with rig:
        backpressure = rig.broker.backpressure
        rig.declare("deep")
        rig.declare("empty")
        await rig.publish(range(1000), "deep")
        backpressure.measure = lambda: 120 * MIB
        await rig.until(lambda: backpressure.shortage, step=0.3)
        assert rig.session.obstacle(message(0, "deep")) == "low on memory"
        assert rig.session.obstacle(message(0, "empty")) == backpressure.blocked == ""
        backpressure.measure = lambda: 80 * MIB
        await rig.until(lambda: not backpressure.shortage, step=0.3)
        assert rig.session.obstacle(message(0, "deep")) == ""
