"""A message's time to live runs on while it waits in a link."""

import pytest

from tests.gateway.links.pairs import link_of
from tests.system.pairs.clients import EVERY_CLIENT, Letter

WITH_EXPIRY = ["amqp", "amqp10", "mqtt", "stomp", "http"]


@pytest.fixture(scope="module")
def site(make_module_site):
    shovel = '{{from: {{key: "{0}.in.#"}}, to: {{key: "{0}.out.{{1}}"}}, paused: true}}'
    routes = "shovels:\n" + "".join(f"  {name}: {shovel.format(name)}\n" for name in WITH_EXPIRY)
    site = make_module_site(routes, ("amqp", "mqtt", "stomp", "http"))
    for name in WITH_EXPIRY:
        with EVERY_CLIENT[name](site) as client:
            client.publish(f"{name}.in.x", Letter(b"x", id="own", expiry_ms=600_000))
    return site


@pytest.mark.parametrize("protocol", WITH_EXPIRY)
def test_a_message_with_its_own_id_shows_what_is_left(site, protocol):
    waited = link_of(site, protocol, oldest_seconds=lambda age: age > 1.1)["oldest_seconds"]
    with EVERY_CLIENT[protocol](site) as client:
        client.subscribe(f"{protocol}.out")
        site.http("POST", f"/v1/links/{protocol}/resume")
        letter = client.receive()
    assert letter.id == "own"
    assert 500_000 < letter.expiry_ms <= 600_000 - int(waited) * 1000
