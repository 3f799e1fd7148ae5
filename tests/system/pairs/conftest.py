import contextlib
import secrets

import pytest

from tests.system.pairs.clients import CLIENTS, EVERY_CLIENT


@pytest.fixture(scope="session")
def five_protocols(make_session_site):
    return make_session_site("", tuple(CLIENTS))


@pytest.fixture
def connect(five_protocols):
    """`connect(protocol)` gives a client of the shared site."""
    with contextlib.ExitStack() as cleanup:
        yield lambda protocol: cleanup.enter_context(EVERY_CLIENT[protocol](five_protocols))


@pytest.fixture
def name():
    return "t" + secrets.token_hex(6)
