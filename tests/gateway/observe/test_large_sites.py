"""However many queues and links a site has, looking at them takes short turns of the loop and misses none."""

import asyncio
import random

from broker.inspect import turns
from broker.model.settings import QueueSettings
from gateway.observe.health import queue_checks
from gateway.observe.metrics import MOST_NAMED, scrape
from tests.gateway.in_process import most_calls_in_a_turn, on_virtual_time, send, start
from tests.gateway.links.test_rest import shovels
from tests.gateway.observe.support import Scrape
from tests.support import amqp


def declare(site, count):
    admin = site.broker.admin("/")
    for number in range(count):
        admin.define(f"q{number}", QueueSettings())


async def test_sorting_in_turns_is_sorting():
    chance = random.Random(1)
    for count in (0, 1, turns.READ, 2 * turns.READ + 1):
        items = [(chance.randrange(50), number) for number in range(count)]
        assert await turns.sorted_in_turns(items, lambda item: item[0]) == sorted(items)


@on_virtual_time
async def test_no_turn_of_a_scrape_visits_every_queue_or_link():
    site, count = await start(shovels(400)), 24_000
    declare(site, count)
    await site.broker.stored()
    assert await most_calls_in_a_turn(scrape(site.broker, site.health, site.queue_counts, None)) < 3 * count


@on_virtual_time
async def test_queues_may_come_and_go_during_a_look():
    site, count = await start("store: memory"), 3 * turns.READ
    declare(site, count)
    admin, changes = site.broker.admin("/"), 0
    looking = asyncio.ensure_future(scrape(site.broker, site.health, site.queue_counts, None))
    while not looking.done():
        changes += 1
        admin.prune(f"q{count - changes}", False)
        admin.define(f"new{changes}", QueueSettings())
        await asyncio.sleep(0)
    assert changes > 10
    assert b'crossdock_problems{severity="error",site="local"} 0.0' in looking.result()


@on_virtual_time
async def test_unread_queues_past_a_bound_share_one_problem(monkeypatch):
    monkeypatch.setattr(queue_checks, "MOST_UNREAD", 2)
    monkeypatch.setattr(queue_checks, "UNREAD_MS", 5000)
    site = await start("store: memory")
    declare(site, 5)
    for number in range(5):
        send(site, f"q{number}")
    await asyncio.sleep(10)
    found = {problem.id: problem.messages for problem in (await site.health.judge()).problems}
    assert found == {"queue-unread:q0": 1, "queue-unread:q1": 1, "queue-unread": 3}


def test_a_long_list_is_streamed_whole_and_the_metrics_cover_it(make_site):
    site = make_site("site: large")
    names = [f"q{number:04}" for number in range(2 * turns.VIEWED + 1)]
    queues = [{"vhost": "/", "name": name, "durable": True} for name in reversed(names)]
    assert site.http("POST", "/api/definitions", {"queues": queues}).status < 300
    filled = names[:: len(names) // (MOST_NAMED + 50)]
    with amqp.channel(site) as channel:
        channel.confirm_delivery()
        for name in [*filled, filled[7]]:
            channel.basic_publish("", name, b"body")

    response = site.http("GET", "/api/queues?columns=name")
    assert response.headers["transfer-encoding"] == "chunked"
    assert response.json() == [{"name": name} for name in names]
    page = site.http("GET", "/api/queues?page=1&page_size=2&sort=messages&sort_reverse=true").json()
    assert ([queue["name"] for queue in page["items"]], page["total_count"]) == ([filled[7], filled[-1]], len(names))

    metrics = Scrape(site)
    assert metrics("unnamed", kind="queue") == len(names) - MOST_NAMED
    assert metrics("queue_ready_messages", queue="") == len(filled) - MOST_NAMED
    assert sum(sample.value for sample in metrics.all("queue_ready_messages")) == len(filled) + 1
