import secrets

import pytest


@pytest.fixture(scope="session")
def jetstream_site(make_session_site):
    return make_session_site("", ("nats",))


@pytest.fixture(params=["jetstream_site", "nats_server"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def name():
    return "s" + secrets.token_hex(6)
