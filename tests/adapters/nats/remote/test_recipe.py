"""docs/recipes/jetstream.md, as it is written."""

import contextlib
import re

import pytest

from tests.adapters.link.kit import Letter
from tests.adapters.nats.remote.kit import JetStreamKit
from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp
from tests.support.build import PROJECT
from tests.support.line import FROM_TARGET
from tests.support.peers import NatsServer
from tests.support.wait import wait_until

PAGE = (PROJECT / "docs/recipes/jetstream.md").read_text()
RECIPE = dict(re.findall(r"(?ms)^```(\w+)\n(.*?)^```", PAGE))

pytestmark = pytest.mark.slow


def test_the_recipe(server_of, make_site, make_line, tmp_path):
    server_of(JetStreamKit)  # skips where there is no server to be had
    users = f"{{user: link, password: secret}}\n{{user: plant-1, password: pw, {RECIPE['text']}}}"
    with (
        NatsServer(tmp_path, f"authorization {{users: [\n{users}\n]}}") as server,
        contextlib.closing(JetStreamKit(server)) as kit,
    ):
        for stream, subject in re.findall(r"(?m)^\| `([A-Z]+)` \| `(\S+)` \|$", PAGE):
            kit.make_stream(stream, subjects=[subject])
        line = make_line(server.port())
        # An AMQP listener is added, to see what the commands become.
        routes = re.sub(r":-\d+", "", RECIPE["yaml"]).replace("listen:", "listen:\n  amqp: ${AMQP_PORT}")
        environment = {"NATS_URL": f"nats://127.0.0.1:{line.port}", "NATS_PASSWORD": "pw"}
        site = make_site(routes + "queues: {seen: {bind: {topic: commands/oven/off}}}", env=environment)
        link_of(site, "readings", state="running")

        line.hold(FROM_TARGET)
        assert site.http("POST", "/v1/topics/sensors/oven/temp", b"180", {"Idempotency-Key": "r-17"}).status == 202
        [stored] = wait_until(lambda: kit.stored("READINGS"))
        line.cut()
        assert site.http("POST", "/v1/topics/sensors/oven/temp", b"181").status == 202
        kit.put("commands", [Letter(b"now")], "plant-1.oven.off")
        link_of(site, "readings", backlog=2, error=saying("refused"))
        line.restore()

        link_of(site, "readings", moved=2, backlog=0)
        assert (stored.subject, stored.data) == ("readings.plant-1.oven.temp", b"180")
        assert re.fullmatch("r-17~[0-9a-f]{24}", stored.headers["Nats-Msg-Id"])
        assert [message.data for message in kit.stored("READINGS")] == [b"181"]
        assert amqp.bodies_of(amqp.take(site, "seen", 1)) == [b"now"]
        wait_until(lambda: kit.consumer("COMMANDS")["ack_floor"]["stream_seq"] == 1)
        assert "Violation" not in server.log()
        site.stop()
