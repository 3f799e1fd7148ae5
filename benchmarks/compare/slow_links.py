"""An edge that dials a hub over a line of its own: two sites, or two Mosquittos and a bridge."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.line import Line
from tests.support.mqtt import MqttClient
from tests.support.peers import Peer, StockMosquitto
from tests.support.site import Site
from tests.support.wait import wait_until

_QUEUES = "queues: {bulk.out: , bulk.in: }"
_EDGE = """
site: edge
{queues}
remotes:
  hub:
    url: crossdock://127.0.0.1:{port}
    {remote}
shovels:
"""
_SHOVELS = {
    "plant": '{from: {topic: "plant/#"}, to: {remote: hub, topic: "plant/{1}"}}',
    "push": "{from: {queue: bulk.out}, to: {remote: hub, queue: bulk.in}}",
    "pull": "{from: {remote: hub, queue: bulk.out}, to: {queue: bulk.in}}",
}


class Link(NamedTuple):
    edge: Site | Peer
    hub: Site | Peer
    line: Line


def sites(folder: Path, cleanup: ExitStack, line: dict[str, Any], shovels: tuple[str, ...], remote: str = "") -> Link:
    """`line` has the options of the line, and `remote` is one more line of YAML for the remote."""
    keep = cleanup.enter_context
    hub = keep(Site(folder / "hub", f"site: hub\n{_QUEUES}"))
    between = keep(Line(hub.port("http"), **line))
    routes = _EDGE.format(queues=_QUEUES, port=between.port, remote=remote)
    edge = keep(Site(folder / "edge", routes + "".join(f"  {name}: {_SHOVELS[name]}\n" for name in shovels)))
    return Link(edge, hub, between)


def bridge(folder: Path, cleanup: ExitStack, line: dict[str, Any]) -> Link:
    keep = cleanup.enter_context
    hub = keep(StockMosquitto(folder / "hub", age="newest"))
    between = keep(Line(hub.port(), **line))
    edge = keep(
        StockMosquitto(
            folder / "edge", f"connection hub\naddress 127.0.0.1:{between.port}\ntopic plant/# out 1", "newest"
        )
    )
    return Link(edge, hub, between)


def wait_until_up(link: Link) -> None:
    edge = link.edge
    if isinstance(edge, Site):
        wait_until(lambda: all(one["state"] == "running" for one in edge.links().values()), 60, "links", show=edge.log)
        return
    with MqttClient(link.hub.port("mqtt")) as client:
        client.subscribe("$SYS/broker/connection/+/state")
        while client.receive().payload != b"1":
            pass
