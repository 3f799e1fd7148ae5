"""A buffer or a session's backlog has a bound only if someone set one."""

from tests.gateway.links.pairs import link_of, remote
from tests.support import amqp
from tests.system.pressure.support import Device, consume

GIB = 1 << 30


def bounds_of(site, queue):
    arguments = site.http("GET", f"/api/queues/%2F/{queue}", auth=("guest", "guest")).json()["arguments"]
    return {name: value for name, value in arguments.items() if "max-length" in name}


def linked(make_site, hub_routes="", settings=""):
    hub = make_site(f"site: hub\n{hub_routes}")
    link = f"shovels:\n  move: {{from: {{remote: hub, topic: t}}, to: {{queue: in}}, {settings}}}\n"
    plant = make_site(f"site: plant\n{remote('hub', hub.port('http'))}{link}")
    link_of(plant, state="running")
    plant.stop()
    return hub, plant


def test_nothing_has_a_bound_by_default(make_site):
    hub, _ = linked(make_site)
    Device(hub, "away", "t").close()
    assert bounds_of(hub, "crossdock.plant.move") == {}
    assert bounds_of(hub, "amq.mqtt.%2Faway") == {}


def test_a_limit_that_is_taken_out_of_the_file_ends_for_those_that_are_away(make_site):
    hub, plant = linked(make_site, "limits: {buffer: 3000}", "buffer: {max_bytes: 1GiB}")
    Device(hub, "away", "t").close()
    hub.rewrite("site: hub")
    assert hub.http("POST", "/v1/reload").status == 200
    sent = [b"%1000d" % number for number in range(10)]
    amqp.publish(hub, "t", sent, "amq.topic")
    hub.restart()
    assert bounds_of(hub, "crossdock.plant.move") == {"x-max-length-bytes": GIB}  # what its link asked for
    link_of(plant.start(), moved=10)
    assert consume(plant, "in", 10) == sent
    device = Device(hub, "away")
    assert [device.receive() for _ in sent] == sent
    device.close()
