import contextlib
import secrets

import pytest

from tests.adapters.rabbit_stream.clients import Raw

PROTOCOLS = ("stream", "amqp", "mqtt", "http")
ROUTES = """
limits: {message_size: 2MiB}
streams:
  readings: {bind: {topic: "sensors/#"}}
"""


@pytest.fixture(scope="session")
def crossdock(make_session_site):
    return make_session_site(ROUTES, PROTOCOLS)


@pytest.fixture
def name():
    return "s" + secrets.token_hex(6)


@pytest.fixture
def dial():
    """`dial(port)` gives a client that has sent nothing yet."""
    with contextlib.ExitStack() as cleanup:
        yield lambda *args, **options: cleanup.enter_context(contextlib.closing(Raw(*args, **options)))


@pytest.fixture
def connect(dial):
    return lambda broker, *args, **options: dial(broker.port("stream")).open(*args, **options)
