import contextlib

import pytest

from tests.adapters.mqtt.remote.support import PlayedBroker


@pytest.fixture
def broker():
    """An MQTT broker that the test plays."""
    with contextlib.closing(PlayedBroker()) as played:
        yield played
