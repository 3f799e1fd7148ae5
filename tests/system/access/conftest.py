import contextlib

import pytest

from tests.system.access.actors import ACTORS, PASSWORD

PROTOCOLS = ("amqp", "mqtt", "stomp", "nats", "http")

USERS = {
    "admin": 'role: admin, vhosts: ["/", other]',
    "free": "",
    "nobody": "write: []",
    "wide": 'configure: "*", write: "*", read: "*"',
    "writer": "write: [events, fan, jobs, amq.default]",
    "reader": "read: [events, fan, fed, jobs]",
    "narrow": 'write: [events, fan], read: [events, fan], publish: {key: "up.#"}, subscribe: {key: "down.#"}',
    "device": 'publish: {topic: "own/{user}/#"}, subscribe: {topic: "own/{user}/#"}',
    "fleet": 'publish: {topic: "fleet/{client}/#"}, subscribe: {topic: "fleet/{client}/#"}',
    "maker": 'configure: "{user}.*", write: ["{user}.*", events], read: "{user}.*", publish: {key: "up.#"}',
    "asker": 'publish: {key: "rpc.#"}, subscribe: {key: ["replies.{user}.#", "news.#"]}',
    "responder": 'subscribe: {key: "rpc.#"}',
    "worker": 'write: jobs, read: "*", publish: {key: "up.#"}',
    "stamped": "stamp: true",
    "tenant": "vhosts: other",
}

TOPOLOGY = """
exchanges: {events: topic, fan: fanout, closed: topic, fed: {type: topic, bind: {exchange: closed, key: never}}}
queues: {jobs: {}, payroll: {}}
vhosts:
  other:
    queues: {jobs: {}}
"""


def users(settings):
    return "users:\n" + "".join(f"  {name}: {{password: {PASSWORD}, {rest}}}\n" for name, rest in settings.items())


@pytest.fixture(scope="session")
def closed_site(make_session_site):
    return make_session_site(users(USERS) + TOPOLOGY, PROTOCOLS, auth=("admin", PASSWORD))


@pytest.fixture
def at():
    """`at(site, protocol, user)` gives an actor."""
    with contextlib.ExitStack() as cleanup:
        yield lambda site, protocol, *args, **options: cleanup.enter_context(
            contextlib.closing(ACTORS[protocol](site, *args, **options))
        )


@pytest.fixture
def act(at, closed_site):
    """`act(protocol, user)` gives an actor at the shared site."""
    return lambda *args, **options: at(closed_site, *args, **options)
