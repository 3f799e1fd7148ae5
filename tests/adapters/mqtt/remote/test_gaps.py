"""A gap in Mosquitto's packet ids is a loss only as far as its counter of drops says so."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from adapters.mqtt.codec import Publish
from adapters.mqtt.remote.gaps import GapWatch

COUNTER = b"$SYS/broker/publish/messages/dropped"


@pytest.mark.parametrize(("counter", "dropped", "is_warned"), [(b"0", [], False), (b"2", [2], False), (None, [], True)])
async def test_a_gap_is_counted_forgiven_or_warned_of(counter, dropped, is_warned):
    counted, subscribed = [], []
    connection = SimpleNamespace(is_v5=True, subscribe=subscribed.append, unsubscribe=subscribed.append, error="closed")
    watch = GapWatch(counted.append)
    watch.begin(connection, True, bool, bool)
    watch.inspect([Publish(b"a", b"", 1, False, packet_id, b"") for packet_id in [*range(1, 151), 154]])
    assert [each.text for each in subscribed] == [COUNTER]
    if counter is not None:
        watch.inspect([Publish(COUNTER, counter, 0, True, 0, b"")])
    asyncio.get_running_loop().time = lambda: time.monotonic() + 60
    assert (counted, "has skipped 3" in watch.notice) == (dropped, is_warned)
