import contextlib
import secrets

import pytest

from tests.adapters.nats.server.raw import Raw


@pytest.fixture(scope="session")
def nats_site(make_session_site):
    """With nats-server's own limit on size, so that the same tests fit both."""
    return make_session_site("limits: {message_size: 1MiB}", ("nats",))


@pytest.fixture(params=["nats_site", "nats_server"])
def port(request):
    return request.getfixturevalue(request.param).port("nats")


@pytest.fixture
def name():
    return "t" + secrets.token_hex(6)


@pytest.fixture
def raw():
    with contextlib.ExitStack() as cleanup:
        yield lambda *args, **options: cleanup.enter_context(contextlib.closing(Raw(*args, **options)))
