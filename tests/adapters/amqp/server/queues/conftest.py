import pytest

from tests.adapters.amqp.conftest import broker, channel, open_channel, own

__all__ = ["broker", "channel", "open_channel", "own"]


@pytest.fixture(scope="package")
def site(make_session_site):
    return make_session_site("", ["amqp", "mqtt", "stomp", "http"])
