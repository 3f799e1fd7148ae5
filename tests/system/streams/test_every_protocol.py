"""What holds alike for a stream's readers over AMQP, STOMP, HTTP and NATS."""

import asyncio
import base64
import contextlib
import re
import time
from datetime import UTC, datetime, timedelta

import pytest
from pika.exceptions import ChannelClosedByBroker

from adapters.amqp import frames
from adapters.amqp.methods import Method
from broker.session.streams import MAX_UNSETTLED
from tests.adapters.amqp.server.support import Bare, Channel, connect
from tests.adapters.http.api.clients import NDJSON, Events, assert_error, bodies, ndjson, publish
from tests.adapters.nats.jetstream import client as jetstream
from tests.adapters.stomp.server.clients import Raw
from tests.support import faults
from tests.support.mqtt import MqttClient
from tests.support.wait import wait_until

ADMIN = ("admin", "secret")
ROUTES = """
users:
  admin: {password: secret, role: admin}
  stranger: {password: secret, read: other}
  slow: {password: secret, rate: {deliver: 40/s}}
  leaver: {password: secret, read: "*"}
  demoted: {password: secret, read: [log, other]}
streams:
  log: {}
  large: {}
  long: {}
  tight: {max_length: 1, overflow: reject, dedup: 1h}
"""


class AmqpReader:
    kind = "amqp"

    def __init__(self, site, stream, start="first", user="admin", prefetch=1000):
        self.bare = bare = Bare(site, 32 << 10)
        bare.log_in(response=f"\0{user}\0secret".encode()).expect(Method.CONNECTION_TUNE)
        bare.send(0, Method.CONNECTION_TUNE_OK, 16, frames.MAX_FRAME, 0)
        bare.send(0, Method.CONNECTION_OPEN, "/", b"", False)
        bare.expect(Method.CONNECTION_OPEN_OK)
        bare.send(1, Method.CHANNEL_OPEN, b"")
        bare.expect(Method.CHANNEL_OPEN_OK)
        bare.send(1, Method.BASIC_QOS, 0, prefetch, False)
        bare.expect(Method.BASIC_QOS_OK)
        bare.send(1, Method.BASIC_CONSUME, stream, b"r", False, False, False, False, {"x-stream-offset": start})
        bare.expect(Method.BASIC_CONSUME_OK)

    def take(self):
        self.bare.expect(Method.BASIC_DELIVER)
        return [self.bare.frame() for _ in range(2)][1][1].decode()

    def farewell(self):
        return self.bare.expect(Method.CONNECTION_CLOSE)[1].decode()

    def close(self):
        self.bare.__exit__()


class StompReader:
    kind = "stomp"

    def __init__(self, site, stream, start="first", user="admin", prefetch=1000):
        self.raw = Raw(site.port("stomp"), headers=f"login:{user}\npasscode:secret\n", receive_buffer=32 << 10)
        terms = f"ack:client\nprefetch-count:{prefetch}\nx-stream-offset:{start}"
        self.raw.write(f"SUBSCRIBE\nid:r\ndestination:/amq/queue/{stream}\n{terms}\n\n\0")

    def take(self):
        return self.raw.expect("MESSAGE").body.decode()

    def farewell(self):
        return self.raw.expect("ERROR").headers["message"]

    def close(self):
        self.raw.cut()


class HttpReader:
    kind = "http"

    def __init__(self, site, stream, start="first", user="admin"):
        login = "Authorization: Basic " + base64.b64encode(f"{user}:secret".encode()).decode()
        self.events = Events(site, f"/v1/streams/{stream}?start={start}", True, [login])

    def take(self):
        return self.events.next()["body"]

    def farewell(self):
        kind, data = self.events.next_event()
        assert (kind, self.events.next_event()) == ("error", None)
        return data["error"]

    def close(self):
        self.events.__exit__()


READERS = (AmqpReader, StompReader, HttpReader)


@pytest.fixture(scope="module")
def site(make_module_site):
    site = make_module_site(ROUTES, ("amqp", "stomp", "http"), auth=ADMIN)
    publish(site, "/v1/streams/log", ndjson(*range(60)), NDJSON)
    return site


@pytest.fixture
def opened():
    with contextlib.ExitStack() as cleanup:
        yield lambda client: cleanup.enter_context(contextlib.closing(client))


def readers_of(site, name):
    return next(each["readers"] for each in site.http("GET", "/v1/status").json()["streams"] if each["name"] == name)


def test_what_mqtt_published_is_replayed_from_ten_minutes_ago(make_site, opened):
    routes = 'streams: {readings: {bind: {topic: "sensors/#"}}}'
    site = make_site(routes, ("mqtt", "nats", "amqp", "stomp", "http"), launcher=faults.LAUNCHER, start=False)
    # The time passes while the site is down: a clock that is set under a running site ages nothing.
    for minutes, payloads in ((11, ["old 1", "old 2"]), (9, ["new 1", "new 2"]), (0, ["new 3"])):
        faults.Faults(site).set_clock_offset(-60 * minutes)
        site.restart(hard=True)
        with MqttClient(site.port("mqtt")) as sensor:
            for payload in payloads:
                sensor.publish("sensors/kiln/temp", payload)
    expected, moment = ["new 1", "new 2", "new 3"], datetime.now(UTC) - timedelta(minutes=10)

    async def over_nats():
        async with jetstream.connect(site) as js:
            config = {"deliver_policy": "by_start_time", "opt_start_time": moment}
            await js.add_consumer("readings", durable_name="d", **config)
            return [message.data.decode() for message in await jetstream.fetch(js, "readings", "d", 3)]

    assert asyncio.run(over_nats()) == expected
    times = (moment, f"timestamp={int(moment.timestamp())}", f"{moment:%Y-%m-%dT%H:%M:%SZ}")
    for kind, since in zip(READERS, times, strict=True):
        for start in ("10m", since):
            reader = opened(kind(site, "readings", start))
            assert [reader.take() for _ in expected] == expected, (kind.kind, start)
    messages = site.http("GET", "/v1/streams/readings/messages?start=10m").json()["messages"]
    assert (bodies(messages), messages[0]["topic"], messages[0]["sequence"]) == (expected, "sensors/kiln/temp", 3)


def test_a_stuck_reader_is_sent_little_shows_its_lag_and_loses_nothing(site, opened):
    sent = [f"{number:04}" * 16_000 for number in range(320)]  # 20 MB
    publish(site, "/v1/streams/large", "\n".join(f'"{body}"' for body in sent), NDJSON)
    stuck = [opened(kind(site, "large")) for kind in READERS]
    wait_until(lambda: len(readers_of(site, "large")) == 3)
    # Another reader gets to the end meanwhile, so these would have too.
    with contextlib.closing(AmqpReader(site, "large")) as quick:
        assert [quick.take()[1:-1] for _ in sent] == sent
    shown = wait_until(lambda: len(found := readers_of(site, "large")) == 3 and found)
    assert [reader["kind"] for reader in shown] == ["amqp", "http", "stomp"]
    # What did go out is in the kernel's buffers, but for a batch or two.
    assert all(len(sent) / 2 < reader["lag"] < len(sent) for reader in shown), shown
    assert shown[0]["unacknowledged"] == len(sent) - shown[0]["lag"]
    for reader in stuck:
        assert [reader.take()[1:-1] for _ in sent] == sent
    assert [reader["lag"] for reader in readers_of(site, "large")] == [0, 0, 0]
    for reader in stuck:
        reader.close()
    wait_until(lambda: not readers_of(site, "large"))


def test_a_connection_may_leave_only_so_many_unacknowledged(site, opened):
    each = MAX_UNSETTLED // 20
    publish(site, "/v1/streams/long", "0\n" * each, NDJSON)
    raw = opened(StompReader(site, "long", prefetch=each)).raw
    terms = f"destination:/amq/queue/long\nack:client\nprefetch-count:{each}\nx-stream-offset:first"
    for number in range(20):
        raw.write(f"SUBSCRIBE\nid:{number}\n{terms}\n\n\0")

    def skip(count):
        while count > 0:
            count -= raw.socket.recv(1 << 20).count(b"\0")
        assert count == 0

    skip(MAX_UNSETTLED)
    shown = readers_of(site, "long")
    assert (sum(r["unacknowledged"] for r in shown), sum(r["lag"] for r in shown)) == (MAX_UNSETTLED, each)
    first = max(shown, key=lambda reader: reader["unacknowledged"])
    raw.write(f"UNSUBSCRIBE\nid:{first['name']}\n\n\0")
    skip(min(first["unacknowledged"], each - first["lag"]))


def test_reading_and_appending_need_their_grants(site, opened):
    channel = Channel(opened(connect(site, ("stranger", "secret"))))
    for name in ("log", "missing"):  # the answer does not tell them apart
        for act in (Channel.listen, lambda channel, name: channel.basic_get(name)):
            with pytest.raises(ChannelClosedByBroker, match="403"):
                act(channel.another(), name)
        assert "refused" in opened(StompReader(site, name, user="stranger")).farewell()
        for method, path in (("GET", ""), ("GET", "/messages"), ("POST", "")):
            assert site.http(method, f"/v1/streams/{name}{path}", auth=("stranger", "secret")).status == 403
    assert site.http("POST", "/v1/streams/log", auth=("leaver", "secret")).status == 403


def test_a_repeat_gets_the_originals_number_and_a_full_stream_refuses(site):
    assert [publish(site, "/v1/streams/tight", "x", {"Idempotency-Key": "k"})["sequence"] for _ in range(2)] == [1, 1]
    assert_error(site.http("POST", "/v1/streams/tight", "y"), 429, "full", "the stream is full")
    assert site.http("GET", "/v1/status", auth=ADMIN).json()["drops"]["refused"] == 1


def test_a_users_delivery_rate_covers_all_its_readers(site, opened):
    began = time.monotonic()
    page = site.http("GET", "/v1/streams/log/messages", auth=("slow", "secret")).json()
    assert (len(page["messages"]), page["more"]) == (40, True)
    for kind, start in zip(READERS, (49, 49, 50), strict=True):
        reader = opened(kind(site, "log", start, "slow"))
        assert [reader.take() for _ in range(11)] == [str(number) for number in range(49, 60)]
    assert time.monotonic() - began > 30 / 40


def test_readers_end_with_their_login_or_their_grant(site, opened):
    readers = [opened(kind(site, "log", "last", user)) for kind in READERS for user in ("leaver", "demoted")]
    assert [reader.take() for reader in readers] == ["59"] * 6
    site.rewrite(ROUTES.replace("leaver", "joiner").replace("[log, other]", "other"))
    assert site.http("POST", "/v1/reload").status == 200
    publish(site, "/v1/streams/log", "not for them")
    for reader in readers:
        assert re.search("user has been removed|rights have changed", reader.farewell())


def test_an_amqp_remote_reads_and_writes_streams_of_another_site(site, make_site, opened):
    other = make_site(
        f"""
        remotes:
          far: amqp://admin:secret@127.0.0.1:{site.port("amqp")}
        streams:
          here: {{}}
          back: {{}}
        shovels:
          out: {{from: {{stream: here, start: first}}, to: {{remote: far, stream: made}}}}
          in: {{from: {{remote: far, stream: made, start: first}}, to: {{stream: back}}}}
        """,
        ("http",),
    )

    def has_come(expected):
        return bodies(other.http("GET", "/v1/streams/back/messages").json()["messages"]) == expected

    publish(other, "/v1/streams/here", ndjson(1, 2), NDJSON)
    wait_until(lambda: has_come(["1", "2"]), show=other.links)
    other.stop()
    publish(site, "/v1/streams/made", "3")
    other.start()
    wait_until(lambda: has_come(["1", "2", "3"]), show=other.links)
    Channel(opened(connect(site, ADMIN))).queue_delete("made")
    wait_until(lambda: site.http("POST", "/v1/streams/made", "anew").status == 202, show=other.links)
    wait_until(lambda: has_come(["1", "2", "3", "anew"]), show=other.links)
