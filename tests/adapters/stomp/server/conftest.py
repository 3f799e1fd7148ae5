import contextlib

import pytest

from tests.adapters.stomp.server.clients import Client, Raw

ROUTES = """
limits: {message_size: 2MiB}
exchanges:
  dead: fanout
queues:
  declared: {ttl: 1h, max_length: 1000}
vhosts:
  plant: {}
"""


@pytest.fixture(scope="session")
def crossdock(make_session_site):
    return make_session_site(ROUTES, ("stomp", "amqp", "mqtt", "http"))


@pytest.fixture(params=["crossdock", "rabbitmq"])
def broker(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def opened():
    """Takes a client, and cuts it off after the test."""
    with contextlib.ExitStack() as cleanup:

        def keep(client):
            cleanup.callback(client.cut)
            return client

        yield keep


@pytest.fixture
def connect(broker, opened):
    """Makes stomp.py clients. A test that uses this runs against crossdock and against RabbitMQ."""
    return lambda *args, **options: opened(Client(broker.port("stomp"), *args, **options))


@pytest.fixture
def connect_here(crossdock, opened):
    return lambda *args, **options: opened(Client(crossdock.port("stomp"), *args, **options))


@pytest.fixture
def raw(crossdock, opened):
    return lambda *args, **options: opened(Raw(crossdock.port("stomp"), *args, **options))
