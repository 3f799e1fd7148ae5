"""Streams, their consumers and their mirrors on PostgreSQL, when the store changes hands."""

import asyncio

from nats.errors import Error

from tests.adapters.nats.jetstream.client import connect, fetch, fill, filled, numbers, reaches, until
from tests.support.postgres import new_name
from tests.support.wait import wait_until
from tests.system.failover.nodes import PATIENCE, routes_for, wait_for_role

MIRROR = """
site: hub
remotes: {{pair: {{url: [{urls}]}}}}
streams: {{copy: {{}}}}
shovels:
  mirror: {{from: {{remote: pair, stream: s, start: first}}, to: {{stream: copy}}, dedup: off, retry: {{max: 300ms}}}}
"""


async def test_numbers_ids_consumers_and_a_mirror_carry_over_a_kill(postgres, make_site):
    routes = routes_for(new_name(), postgres.url, f"2s, encrypt: {{key: {'k' * 32}}}")
    first, second = (make_site(routes, ("nats", "http"), start=is_first) for is_first in (True, False))
    second.spawn()
    urls = ", ".join(f'"crossdock://127.0.0.1:{node.port("http")}"' for node in (first, second))
    hub = make_site(MIRROR.format(urls=urls), ("nats",))
    async with connect(hub) as mirror:
        async with filled(first, "s") as js:
            await fill(js, "s", "a" * 100, padding=2000)
            await js.add_consumer("s", durable_name="d", ack_wait=600)
            for message in (await fetch(js, "s", "d", 10))[1:]:
                await message.ack()
            await until(lambda: mirror.stream_info("copy"), lambda info: info.state.messages)
            await js.publish("s.a", b"101", headers={"Nats-Msg-Id": "once"})
            first.kill()
        wait_for_role(second, "ready")
        async with connect(second) as js:
            repeat = await js.publish("s.a", b"101", headers={"Nats-Msg-Id": "once"})
            assert (repeat.seq, repeat.duplicate) == (101, True)
            assert (await js.publish("s.a", b"102")).seq == 102
            await reaches(js, "s", "d", num_ack_pending=1, num_pending=92)
            assert numbers(await fetch(js, "s", "d", 92)) == list(range(11, 103))
        await mirror.add_consumer("copy", durable_name="all")
        assert numbers(await fetch(mirror, "copy", "all", 102)) == list(range(1, 103))


async def test_a_read_that_is_the_first_to_meet_the_fence_deposes_the_node_without_a_traceback(postgres, make_site):
    name = new_name()
    node = make_site(routes_for(name, postgres.url, "1h"), ("nats",))
    async with filled(node, "s", "a"):
        node.restart()  # so that the message is not in memory
    async with connect(node) as js:
        await js.stream_info("s")
        postgres.query(f"UPDATE crossdock_{name}.fence SET token = 0")
        reading = asyncio.create_task(js.get_msg("s", 1))
        await asyncio.to_thread(wait_until, lambda: node.log().count("is ready") == 3, PATIENCE, show=node.log)
        assert not reading.done() or isinstance(reading.exception(), Error | asyncio.TimeoutError)
        reading.cancel()
    assert "Traceback" not in node.log()
    async with connect(node) as js:
        assert (await js.get_msg("s", 1)).data == b"1"
