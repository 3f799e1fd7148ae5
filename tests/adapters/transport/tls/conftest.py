"""One authority that is trusted, one that is not, and sites whose listeners all have TLS."""

import pytest

from tests.gateway.auth.clients import SEEN, WATCHER_ENTRY, listen
from tests.support.certificates import Authority

USERS = f"""
users:
  {WATCHER_ENTRY}
  ann: {{password: anns-password, stamp: true}}
  device-1: {{stamp: true}}
auth: {{certificate: true}}
{SEEN}
"""


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def stranger(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"), "stranger")


@pytest.fixture(scope="session")
def lenient(make_session_site, authority):
    """Takes a client's certificate, or none."""
    return make_session_site(USERS + listen(f"{authority.issue().yaml}, ca: {authority.file}, verify_client: optional"))


@pytest.fixture(scope="session")
def strict(make_session_site, authority):
    """Needs a client's certificate."""
    return make_session_site(USERS + listen(f"{authority.issue().yaml}, ca: {authority.file}, verify_client: true"))
