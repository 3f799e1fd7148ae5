"""Whether the CPU for a message stays flat as bindings, subscription churn, stream consumers and streams grow tenfold.

The core runs in this process, on a store in memory, so that sockets and the disk hide nothing. Each case checks how
many messages arrived. For the compiled build:

PYTHONPATH=.venv/compiled:. python -P -m benchmarks.routing
"""

import argparse
import asyncio
import gc
import random
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any

from broker.api import NEVER, Acks, Broker, ConsumerSettings, GroupDelivery, Session
from broker.model.message import Message
from broker.model.properties import Properties, encode_neutral
from broker.model.settings import Binding, DedupSettings, Limits, QueueSettings
from broker.model.stream_settings import StreamSettings
from broker.store.memory import MemoryStore

_BODY = b"x" * 256
_IDLE_SECONDS = 3

Case = Callable[[Broker, Session, int, int], Awaitable[float]]


class _Counter:
    """A live subscription's listener, and a consumer's member."""

    def __init__(self) -> None:
        self.count = 0

    def take(self, _: Message | GroupDelivery) -> bool:
        self.count += 1
        return True

    def room(self) -> int:
        return 1000

    def pass_time(self, now: int) -> int:
        return NEVER

    def caught_up(self) -> None:
        """It waits for more."""

    def ended(self) -> None:
        """No case deletes a consumer."""


def _start() -> float:
    gc.collect()
    gc.freeze()  # as a site does once it has started
    return time.process_time()


def _each(began: float, arrived: int, count: int) -> float:
    if arrived != count:
        sys.exit(f"{arrived} messages arrived, and not {count}")
    return (time.process_time() - began) / count * 1e6


async def _churn(pattern: bytes, every: int, broker: Broker, session: Session, size: int, count: int) -> float:
    """Each of `size` devices has a key and a subscriber. Another subscription comes and goes every so many messages."""
    heard = _Counter()
    messages = [Message("amq.topic", b"plant.%d.temp" % number, _BODY) for number in range(size)]
    for number in range(size):
        session.subscribe_live("amq.topic", b"plant.%d.*" % number, heard.take)
    for message in messages:
        session.publish(message)
    began = _start()
    for number in range(count):
        if every and not number % every:
            session.subscribe_live("amq.topic", pattern % number, heard.take).close()
        session.publish(messages[number % size])
    return _each(began, heard.count - size, count)


async def _headers(
    wanted: Callable[[int], dict[str, Any]], broker: Broker, session: Session, size: int, count: int
) -> float:
    session.declare_queue("q", QueueSettings(durable=False))
    messages = []
    for number in range(size):
        session.bind(Binding("amq.headers", "q", arguments=wanted(number)))
        headers = {name: float(number) if value == number else value for name, value in wanted(number).items()}
        messages.append(Message("amq.headers", b"", _BODY, properties=encode_neutral(Properties(headers=headers))))
    began = _start()
    for number in range(count):
        session.publish(messages[number % size])
    return _each(began, session.inspect_queue("q").messages, count)


async def _consumers(per_commit: int, broker: Broker, session: Session, size: int, count: int) -> float:
    """Each message is for one consumer of a stream that is at its limit."""
    stream, taken, chance = session.streams.declare("s", StreamSettings(max_length=2000)), _Counter(), random.Random(0)
    with closing(broker.consumer_groups("benchmark")) as consumers:
        for number in range(size):
            settings = ConsumerSettings(is_durable=True, patterns=(b"plant.%d.*" % number,), acks=Acks.NONE)
            consumers.create(stream, "/", f"c{number}", "", settings, 1, []).join(taken)
        await asyncio.sleep(1)
        began, deadline = _start(), time.monotonic() + 600
        for number in range(1, count + 1):
            session.streams.append("s", Message("", b"plant.%d.temp" % chance.randrange(size), _BODY))
            while (not number % per_commit or number == count) and taken.count < number and time.monotonic() < deadline:
                await session.stored()
        return _each(began, taken.count, count)


async def _idle(broker: Broker, session: Session, size: int, count: int) -> float:
    """For each second. Each stream holds a message and its id, and has a consumer that waits."""
    taken = _Counter()
    with closing(broker.consumer_groups("benchmark")) as consumers:
        for number in range(size):
            stream = session.streams.declare(f"s{number}", StreamSettings(3_600_000, dedup=DedupSettings()))
            session.streams.append(stream.name, Message("", b"a", _BODY, id=b"1"))
            consumers.create(stream, "/", "c", "", ConsumerSettings(patterns=(b"a",), acks=Acks.NONE), 1, []).join(
                taken
            )
        await session.stored()
        await asyncio.sleep(1)
        began = _start()
        await asyncio.sleep(_IDLE_SECONDS)
        return _each(began, taken.count, size) * size / _IDLE_SECONDS


_CASES: list[tuple[str, Case, int]] = [
    ("topics, no churn", partial(_churn, b"", 0), 200_000),
    ("topics, an inbox for each 1,000 messages", partial(_churn, b"inbox.%d", 1000), 200_000),
    ("topics, a wildcard for each 1,000", partial(_churn, b"plant.*.alarm%d", 1000), 200_000),
    ("topics, a wildcard for each 100", partial(_churn, b"plant.*.alarm%d", 100), 200_000),
    ("headers, all", partial(_headers, lambda n: {"kind": "reading", "unit": n}), 20_000),
    ("headers, any", partial(_headers, lambda n: {"x-match": "any", "from": n, "to": f"u{n}"}), 20_000),
    (
        "headers, all-with-x",
        partial(_headers, lambda n: {"x-match": "all-with-x", "x-a": n // 99, "x-b": n % 99}),
        20_000,
    ),
    ("headers, any-with-x, void", partial(_headers, lambda n: {"x-match": "any-with-x", f"x-{n}": None}), 20_000),
    ("filtered consumers, one message a commit", partial(_consumers, 1), 3000),
    ("filtered consumers, 100 a commit", partial(_consumers, 100), 20_000),
    ("idle streams with consumers, each second", _idle, 0),
]


async def _measure(case: Case, size: int, count: int) -> float:
    broker = await Broker.open(MemoryStore(), "bench", Limits(disk_free=0), ["/"], None)
    broker.start()
    try:
        return await case(broker, broker.connect_site("/"), size, count)
    finally:
        await broker.close()
        gc.unfreeze()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--only", default="", help="the cases whose names have this text")
    parser.add_argument("--share", type=float, default=1.0, help="of each case's usual number of messages")
    options = parser.parse_args()
    print(f"{'µs of CPU for a message, with so many':44}" + "".join(f"{size:10,}" for size in options.sizes))
    for name, case, count in _CASES:
        if options.only in name:
            costs = [asyncio.run(_measure(case, size, int(count * options.share))) for size in options.sizes]
            print(f"{name:44}" + "".join(f"{cost:10,.1f}" for cost in costs), flush=True)


if __name__ == "__main__":
    main()
