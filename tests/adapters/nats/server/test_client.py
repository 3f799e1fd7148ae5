"""What nats-py sees, on crossdock and on nats-server alike."""

import asyncio
import contextlib

import nats
import pytest
from nats.errors import NoRespondersError


@contextlib.asynccontextmanager
async def connected(port, **options):
    client = await nats.connect(f"nats://127.0.0.1:{port}", allow_reconnect=False, connect_timeout=20, **options)
    try:
        yield client
    finally:
        await client.close()


async def settle(*clients):
    for client in clients:
        await client.flush(20)
        await client.flush(20)  # the first PING overtakes what the library has buffered


async def received(subscription):
    return [await subscription.next_msg() for _ in range(subscription.pending_msgs)]


@pytest.mark.parametrize("body", [b"", b"\xff\0\r\nPING\r\n", bytes(range(256)) * 4096], ids=["empty", "odd", "1MiB"])
async def test_a_body_arrives_unchanged(port, name, body):
    async with connected(port) as publisher, connected(port) as subscriber:
        subscription = await subscriber.subscribe(name)
        await settle(subscriber)
        await publisher.publish(name, body, reply="answer.here")
        message = await subscription.next_msg(20)
        assert (message.subject, message.reply, message.data, message.headers) == (name, "answer.here", body, None)


async def test_headers_arrive_unchanged(port, name):
    headers = {"Nats-Msg-Id": "m-1", "content-TYPE": "a/b", "Place": "Zürich 東京", "Empty": "", "Colon": "a: b"}
    async with connected(port) as client:
        subscription = await client.subscribe(name)
        await client.publish(name, b"x", headers=headers)
        assert (await subscription.next_msg(20)).headers == headers


async def test_wildcards(port, name):
    subjects = ["", ".a", ".a.b", ".a.b.c", ".x.b", ".#", ".a*", ".a/b"]
    expected = {
        ".*": [".a", ".#", ".a*", ".a/b"],
        ".>": subjects[1:],
        ".a.>": [".a.b", ".a.b.c"],
        ".*.b": [".a.b", ".x.b"],
        ".*.*.>": [".a.b.c"],
        ".#": [".#"],
    }
    async with connected(port) as client:
        subscriptions = {pattern: await client.subscribe(name + pattern) for pattern in expected}
        for subject in subjects:
            await client.publish(name + subject)
        await settle(client)
        for pattern, subscription in subscriptions.items():
            assert [message.subject.removeprefix(name) for message in await received(subscription)] == expected[pattern]


async def test_subjects_that_look_escaped_stay_as_they_are(port, name):
    async with connected(port) as client:
        for token in ("a%20b", "~a%20b", "%", "100%", "%2A", "caf%C3%A9", "café", "%FF", "%2520"):
            subscription = await client.subscribe(f"{name}.{token}")
            await client.publish(f"{name}.{token}")
            assert (await subscription.next_msg(20)).subject == f"{name}.{token}"


async def test_each_queue_group_gets_each_message_once_and_in_order(port, name):
    async with connected(port) as one, connected(port) as two:
        workers = [await one.subscribe(f"{name}.a", "work"), await two.subscribe(f"{name}.*", "work")]
        others = [await two.subscribe(f"{name}.a", "audit"), await two.subscribe(f"{name}.a")]
        await settle(two)
        for number in range(200):
            await one.publish(f"{name}.a", b"%d" % number)
        await settle(one, two)
        first, second, audit, plain = [[int(m.data) for m in await received(s)] for s in workers + others]
    assert first and second
    assert sorted(first + second) == audit == plain == list(range(200))


async def test_requests_get_their_own_replies(port, name):
    async def double(message):
        await message.respond(message.data * 2)

    async with connected(port) as service, connected(port) as client:
        await service.subscribe(name, cb=double)
        await settle(service)
        replies = await asyncio.gather(*(client.request(name, b"%d" % n, timeout=20) for n in range(50)))
        assert [reply.data for reply in replies] == [b"%d%d" % (n, n) for n in range(50)]
        assert (await client.request(name, b"a", timeout=20, old_style=True)).data == b"aa"


async def test_no_responders_once_the_service_has_left(port, name):
    async with connected(port) as service, connected(port) as client:
        subscription = await service.subscribe(name)
        await subscription.unsubscribe()
        await settle(service)
        with pytest.raises(NoRespondersError):
            await client.request(name, timeout=20)


async def test_no_echo_hides_only_a_clients_own_messages(port, name):
    async with connected(port, no_echo=True) as quiet, connected(port, no_echo=True) as other:
        own, own_share = await quiet.subscribe(name), await quiet.subscribe(name, "group")
        other_share = await other.subscribe(name, "group")
        await settle(other)
        for _ in range(20):
            await quiet.publish(name, b"quiet")
        await settle(quiet)
        await other.publish(name, b"other")
        await settle(other, quiet)
        assert [m.data for m in await received(own)] == [m.data for m in await received(own_share)] == [b"other"]
        assert [m.data for m in await received(other_share)] == [b"quiet"] * 20


async def test_a_verbose_client_drains(port, name):
    seen = []

    async def note(message):
        seen.append(message.data)

    async with connected(port, verbose=True, pedantic=True) as client:
        await client.subscribe(name, cb=note)
        for _ in range(100):
            await client.publish(name, b"x")
        await settle(client)
        await client.drain()
    assert seen == [b"x"] * 100
