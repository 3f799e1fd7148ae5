import contextlib
import secrets

import pytest

from tests.adapters.mqtt.server.raw import Raw
from tests.support.mqtt import V5, V31, V311, MqttClient


@pytest.fixture(scope="session")
def crossdock(make_session_site):
    """Not the site of the other suites, as retained messages and sessions are left behind."""
    return make_session_site()


@pytest.fixture(params=["crossdock", "mosquitto"])
def either(request):
    """Runs the test against both servers."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def server(request):
    """What `connect` and `dial` reach by default."""
    return request.getfixturevalue("either" if "either" in request.fixturenames else "crossdock")


@pytest.fixture(params=[V31, V311, V5], ids=["3.1", "3.1.1", "5"])
def version(request):
    return request.param


@pytest.fixture
def name():
    """For topics and client ids of the test's own."""
    return f"t{secrets.token_hex(5)}"


@pytest.fixture
def connect(request):
    """Makes paho clients, of MQTT 5 unless told otherwise."""

    def make(client_id=None, *, to=None, version=V5, **options):
        port = (to or request.getfixturevalue("server")).port("mqtt")
        return cleanup.enter_context(MqttClient(port, client_id, version=version, **options))

    with contextlib.ExitStack() as cleanup:
        yield make


@pytest.fixture
def dial(request):
    """Makes raw connections."""

    def make(level=4, *, to=None, **options):
        port = (to or request.getfixturevalue("server")).port("mqtt")
        return cleanup.enter_context(contextlib.closing(Raw(port, level, **options)))

    with contextlib.ExitStack() as cleanup:
        yield make
