import pytest

from tests.gateway.admin.rabbitmq_api.support import ADMIN, Api, rabbit_hash
from tests.system.access.actors import PASSWORD
from tests.system.access.conftest import PROTOCOLS, at

__all__ = ["at"]

ROUTES = f"""
users:
  admin: {{password: {PASSWORD}, role: admin}}
  watcher: {{password_hash: "{rabbit_hash(PASSWORD)}", role: monitor}}
  peeker: {{password: {PASSWORD}, role: monitor, read: "open.*"}}
  app: {{password: {PASSWORD}}}
exchanges: {{events: topic, orders: direct}}
queues:
  audit: {{bind: [{{exchange: events, key: "a.#"}}, {{exchange: orders}}], max_length: 7}}
shovels:
  copy: {{from: {{exchange: events, key: "never"}}, to: {{queue: audit}}}}
"""


@pytest.fixture(scope="session")
def managed(make_session_site):
    return make_session_site(ROUTES, PROTOCOLS, auth=ADMIN)


@pytest.fixture(scope="session")
def api(managed):
    return Api(managed)
