"""A disk that one link's buffer has filled during an outage."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.adapters.rabbit_stream.clients import Raw
from tests.gateway.links.pairs import QUICK_RETRY, link_of, remote
from tests.gateway.observe.support import problem_of
from tests.support import amqp
from tests.support.wait import wait_until
from tests.system.pairs.clients import EVERY_CLIENT, Letter
from tests.system.pressure.support import KIB, bodies, consume, post
from tests.system.store.disks import CountedDisk
from tests.system.store.launcher import trick

pytestmark = pytest.mark.slow

PROTOCOLS = ("amqp", "mqtt", "stomp", "nats", "http", "stream")
# Of the disk's 48 MiB, the reserve takes 12.
EDGE = """\
site: edge
store: disk/store
limits: {{disk_free: 24MiB}}
streams: {{log: {{}}}}
{remotes}shovels:
  readings: {{from: {{topic: "readings/#"}}, to: {{remote: hub, queue: readings}}, {retry}}}
  alarms: {{from: {{topic: "alarms/#"}}, to: {{remote: hub, queue: alarms}}, {retry}}}
"""


def fill(site, path):
    """Returns the bodies that were taken before the site held them back for good."""
    taken = []
    for body in bodies(400, 128 * KIB):
        if (response := site.http("POST", path, body)).status == 503:
            assert b"low on disk" in response.body
            return taken
        taken.append(body)
    raise AssertionError("the disk never ran low")


def test_only_publishers_into_the_buffer_that_took_the_room_wait(make_site):
    hub = make_site("site: hub", start=False)
    routes = EDGE.format(remotes=remote("hub", hub.port("http")), retry=QUICK_RETRY)
    edge = make_site(routes, PROTOCOLS, start=False, **trick(""))
    with closing(CountedDisk(edge)), ExitStack() as stack, ThreadPoolExecutor(len(EVERY_CLIENT)) as pool:
        readings = fill(edge.start(), "/v1/topics/readings/1")
        # The store gives some room back once it is quiet.
        wait_until(lambda: not (more := fill(edge, "/v1/topics/readings/1")) or readings.extend(more))
        assert len(readings) > 20
        assert "queue 'readings.buffer'" in edge.log()
        assert "publishers into queue 'readings.buffer' are blocked" in problem_of(edge, "blocked")["text"]

        watcher = stack.enter_context(EVERY_CLIENT["mqtt"](edge))
        watcher.subscribe("plant")
        clients = {name: stack.enter_context(kind(edge)) for name, kind in EVERY_CLIENT.items()}
        for name, client in clients.items():
            client.publish("plant.valve", Letter(name.encode()))
            assert watcher.receive().body == name.encode()
            client.publish("alarms.fire", Letter(name.encode()))
        with closing(Raw(edge.port("stream"))) as producer:
            producer.open()
            producer.declare("log")
            producer.publish({1: b"entry"})

        late = [name for name in clients if name not in ("http", "amqp10")]  # their clients cannot wait in a thread
        waiting = [pool.submit(clients[name].publish, "readings.late", Letter(name.encode())) for name in late]
        clients["http"].publish("alarms.fire", Letter(b"last"))
        assert link_of(edge, "readings")["backlog"] == len(readings)
        assert not any(each.done() for each in waiting)

        hub.start()
        for each in waiting:
            each.result()
    assert consume(hub, "alarms", len(clients) + 1) == [*(name.encode() for name in clients), b"last"]
    got = consume(hub, "readings", len(readings) + len(late))
    assert got[: len(readings)] == readings
    assert sorted(got[len(readings) :]) == sorted(name.encode() for name in late)


def test_a_link_into_the_queue_that_took_the_room_leaves_some_for_other_links(make_site):
    hub = make_site("site: hub\nstore: disk/store\nlimits: {disk_free: 24MiB}", start=False, **trick(""))
    links = "".join(
        f"  {name}: {{from: {{queue: {name}}}, to: {{remote: hub, queue: {name}}}, window: 4, {QUICK_RETRY}}}\n"
        for name in ("bulk", "alarms")
    )
    with closing(CountedDisk(hub)):
        edge = make_site(f"site: edge\n{remote('hub', hub.start().port('http'))}shovels:\n{links}")
        link_of(edge, "bulk", state="running")
        sent = bodies(240, 128 * KIB)
        amqp.publish(edge, "bulk", sent)
        link_of(edge, "bulk", error=lambda error: "low on disk" in (error or ""))
        amqp.publish(edge, "alarms", [b"fire"])
        assert consume(hub, "alarms", 1, timeout=15) == [b"fire"]
        assert consume(hub, "bulk", len(sent)) == sent


@pytest.mark.parametrize("dead", ["{}", "{max_length: 1, overflow: reject}"], ids=["arrive", "wait"])
def test_dead_letters_that_take_the_room_hold_back_only_their_own_publishers(make_site, dead):
    queues = f"{{alarms: {{}}, work: {{max_length: 2, dead_letter: {{exchange: '', key: dead}}}}, dead: {dead}}}"
    site = make_site(f"store: disk/store\nlimits: {{disk_free: 24MiB}}\nqueues: {queues}", start=False, **trick(""))
    with closing(CountedDisk(site)):
        taken = fill(site.start(), "/v1/queues/work")
        wait_until(lambda: not (more := fill(site, "/v1/queues/work")) or taken.extend(more))
        assert site.http("POST", "/v1/queues/alarms", b"fire").status == 202
        assert consume(site, "dead", len(taken) - 2) == taken[:-2]
        post(site, "/v1/queues/work", b"more")
