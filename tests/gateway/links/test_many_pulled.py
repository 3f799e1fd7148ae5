"""Two sites with many links between them, in the test's process and on virtual time, so that work can be counted."""

import asyncio

import pytest

from adapters.link.contract import LinkError
from adapters.link.local.queue import LocalSource
from adapters.link.local.stream import LocalStreamSource
from adapters.site.remote.ends import SiteSource
from broker.broker import Broker
from broker.model.identity import Identity
from broker.model.message import Message
from broker.model.settings import ExchangeSettings, ExchangeType
from broker.queues.queue import Queue
from broker.store.memory import MemoryStore
from gateway.links.manager import Links
from gateway.links.status import State
from gateway.reload.declare import declare
from gateway.routes import loader
from tests.gateway.in_process import most_calls_in_a_turn, on_virtual_time


class Socket:
    def __init__(self, inbox, outbox):
        self._inbox, self._outbox = inbox, outbox

    async def send(self, data):
        self._outbox.put_nowait(data)

    async def receive(self):
        if (data := await self._inbox.get()) is None:
            raise LinkError("cut")
        return data

    async def close(self):
        self._inbox.put_nowait(None)
        self._outbox.put_nowait(None)


class Pair:
    """The edge has a shovel with each of these ends, named by its number."""

    async def start(self, folder, ends, hub=""):
        shovels = "".join(f"  s{number}: {{{each}}}\n" for number, each in enumerate(ends))
        self.hub, self.hub_links = await self._start(folder, f"site: hub\n{hub}")
        edge = f'site: edge\nremotes: {{hub: "crossdock://127.0.0.1"}}\nshovels:\n{shovels}'
        self.edge, self.links = await self._start(folder, edge)
        await asyncio.sleep(20)
        return self

    async def identify(self, _login):
        return Identity("edge", sites=("edge",))

    def statuses(self):
        return list(self.links.statuses())

    async def _start(self, folder, text):
        (folder / "routes.yaml").write_text(text)
        routes = loader.load(folder / "routes.yaml", {})
        broker = await Broker.open(MemoryStore(), routes.site, routes.limits, routes.vhosts, self)
        declare(broker, routes)
        links = Links(broker, routes, self._dial)
        broker.start()
        links.start()
        return broker.connect_site("/"), links

    async def _dial(self, _remote, _url):
        up, down = asyncio.Queue(), asyncio.Queue()
        self.socket = Socket(down, up)
        self.serving = asyncio.create_task(self.hub_links.server.serve(Socket(up, down), "edge"))
        return self.socket


def pulling(source):
    return f"from: {{remote: hub, {source}}}, to: {{queue: out}}"


@on_virtual_time
async def test_neither_site_looks_at_an_idle_link_and_a_backlog_is_still_told(tmp_path, monkeypatch):
    looks = []
    for kind in (LocalSource, LocalStreamSource, SiteSource):
        monkeypatch.setattr(kind, "report", lambda end, report=kind.report: looks.append(end) or report(end))
    ends = [pulling(source) + ", paused: true" for source in ("queue: q", "stream: s", "exchange: amq.fanout")]
    pair = await Pair().start(tmp_path, [*ends, pulling("queue: other")], "streams: {s: {}}")
    await asyncio.sleep(20)
    looks.clear()
    await asyncio.sleep(60)
    paused = [link._transfer.source for name in ("s0", "s1", "s2") for link in pair.links.by_name[name]]
    assert [end for end in looks if end not in paused] == []
    for exchange, key in (("", b"q"), ("", b"s"), ("amq.fanout", b"")):
        pair.hub.publish(Message(exchange, key, b"waits"))
    await asyncio.sleep(5)
    assert [status.backlog for status in pair.statuses()] == [1, 1, 1, 0]


@on_virtual_time
async def test_a_pulled_buffer_is_bound_as_soon_as_its_exchange_is_made_anew(tmp_path):
    pair = await Pair().start(tmp_path, [pulling("exchange: x")])
    for count in (1, 2):
        assert "no exchange" in pair.statuses()[0].error
        pair.hub.declare_exchange("x", ExchangeSettings(ExchangeType.FANOUT))
        await asyncio.sleep(0.001)
        pair.hub.publish(Message("x", b"", b"at once"))
        await asyncio.sleep(20)
        assert (pair.statuses()[0].moved, pair.statuses()[0].error) == (count, None)
        pair.hub.delete_exchange("x")
        await asyncio.sleep(2)


@on_virtual_time
async def test_the_links_of_one_queue_do_not_each_search_it_for_their_reports(tmp_path, monkeypatch):
    pair = await Pair().start(tmp_path, [pulling("queue: q") + ", paused: true"] * 100)
    searches = []
    monkeypatch.setattr(Queue, "oldest_stamp", lambda queue, find=Queue.oldest_stamp: searches.append(1) or find(queue))
    pair.hub.publish(Message("", b"q", b"waits"))
    await asyncio.sleep(5)
    assert 0 < len(searches) < 50
    assert {(status.backlog, status.oldest_seconds > 4) for status in pair.statuses()} == {(1, True)}


@pytest.mark.parametrize("ends", [pulling("queue: q"), "from: {queue: q}, to: {remote: hub, queue: q}"])
@on_virtual_time
async def test_after_a_cut_the_links_resume_over_many_turns(tmp_path, ends):
    async def cut():
        await pair.socket.close()
        await asyncio.sleep(5)

    pair = await Pair().start(tmp_path, [ends] * 300)
    most = await most_calls_in_a_turn(cut())
    assert {status.state for status in pair.statuses()} == {State.RUNNING}
    assert most < 45_000  # the hub closes them all in one
