import contextlib

import pytest

from tests.adapters.amqp.server.support import Channel, connect


@pytest.fixture(params=["site", "rabbitmq"])
def broker(request):
    """Runs the test against crossdock and against RabbitMQ. `-k site` or `-k rabbitmq` picks one."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def open_channel():
    """`open_channel(broker)`: a channel on a new connection."""
    with contextlib.ExitStack() as cleanup:

        def close(connection):
            with contextlib.suppress(Exception):  # Some tests kill the broker.
                connection.close()

        def make(broker, confirms=True, **options):
            connection = connect(broker, **options)
            cleanup.callback(close, connection)
            return Channel(connection, confirms)

        yield make


@pytest.fixture
def channel(broker, open_channel):
    return open_channel(broker)


@pytest.fixture
def own(site, open_channel):
    """A channel to crossdock alone, for what RabbitMQ does not do."""
    return open_channel(site)
