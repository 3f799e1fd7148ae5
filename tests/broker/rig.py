"""A broker in the test's own process, on a store that can be watched, stalled and crashed."""

import asyncio
import time
from collections import Counter

from broker.broker import Broker
from broker.model.clock import Clock
from broker.model.message import Message
from broker.model.settings import Binding, Limits, QueueSettings
from broker.model.stream_settings import StreamLimits
from broker.queues.subscription import ConsumeOptions
from broker.store import StoreError, StoreFull, rows
from broker.store.encryption.settings import Encryption
from broker.store.encryption.store import unlock
from broker.store.memory import MemoryStore
from broker.store.postgres.settings import Database
from broker.store.sqlite.store import SqliteStore
from gateway.backups.copy_store import hold

KIB, MIB = 1 << 10, 1 << 20
DAY = 86_400
KEY, OTHER_KEY = "a key for the tests: 0123456789ab", "another key for the tests: 012345"
ENCRYPTED = Encryption(KEY)


def message(number, queue="q", size=16, **fields):
    """Persistent, to the default exchange, with a body that `number_of` can check."""
    body = (b"%07d." % number * (size // 8 + 1))[: max(size, 8)]
    return Message(**{"exchange": "", "key": queue.encode(), "body": body, "persistent": True} | fields)


def number_of(entry):
    body = entry.message.body
    assert body == message(int(body[:7]), size=len(body)).body
    return int(body[:7])


class Collector:
    def __init__(self):
        self.entries = []

    def deliver(self, entries):
        self.entries += entries

    def ended(self, why):
        self.why = why

    @property
    def numbers(self):
        return [number_of(entry) for entry in self.entries]


class WatchedStore:
    def __init__(self, store):
        self.inner = store
        self.reads = Counter()  # rows by kind
        self.written = Counter()  # bytes by kind
        self.is_full = False
        self.has_tail = True
        self.commits_until_crash = None
        self.crashes_after_writing = False

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def scan(self, first, last):
        for row, data in self.inner.scan(first, last):
            self.reads[_kind(row)] += 1
            yield row, data

    def tail_room(self):
        return self.inner.tail_room() if self.has_tail else 0

    def read(self, wanted):
        self.reads.update(map(_kind, wanted))
        return self.inner.read(wanted)

    def commit(self, changes):
        if self.commits_until_crash is not None:
            self.commits_until_crash -= 1
            if self.commits_until_crash == -1 and self.crashes_after_writing:
                self.inner.commit(changes)
            if self.commits_until_crash < 0:
                raise StoreError("crashed")
        if self.is_full:
            raise StoreFull("the disk is full")
        self.inner.commit(changes)
        for row, data in changes.items():
            self.written[_kind(row)] += len(data or b"")


def _kind(row):
    return row & ~rows.LAST_NUMBER


def place_for(request, kind):
    """Where a new store of this kind goes: memory, sqlite or postgres."""
    if kind == "postgres":
        return request.getfixturevalue("postgres").database(lease_ms=60_000)
    return request.getfixturevalue("tmp_path") / "store" if kind == "sqlite" else None


class Rig:
    """Time passes as usual, and also jumps ahead in `skip`. `folder` may be a `Database`, or None for memory."""

    def __init__(self, folder, encryption=None, site="here"):
        self.site = site
        self.folder = folder
        self.encryption = encryption
        self.limits = Limits(disk_free=0)
        self.stream_limits = StreamLimits()
        self.wall_offset = 0
        self.broker = None
        self._memory = MemoryStore()
        self._skipped = 0

    async def __aenter__(self):
        asyncio.get_running_loop().time = lambda: time.monotonic() + self._skipped
        await self.start()
        return self

    async def __aexit__(self, kind, *_):
        if self.broker is not None:
            if kind is None:
                self.check()
            await self.stop()

    def open_store(self):
        if self.folder is None:
            return self._memory
        if isinstance(self.folder, Database):
            return hold(self.folder, may_create=True)
        store = SqliteStore(self.folder)
        store._db.execute("PRAGMA synchronous = OFF")  # no crash here takes the machine with it
        return store

    async def start(self):
        store = self.open_store()
        clock = Clock(lambda: time.time() + self._skipped + self.wall_offset)
        try:
            self.store = WatchedStore(unlock(store, self.encryption, self.site))
            self.broker = await Broker.open(
                self.store, self.site, self.limits, ["/"], None, clock=clock, stream_limits=self.stream_limits
            )
        except StoreError:
            store.close()
            raise
        self.broker.start()
        self.session = self.broker.connect_site("/")
        await self.skip(0)

    async def stop(self):
        broker, self.broker = self.broker, None
        await broker.close()

    async def crash(self):
        """Nothing more reaches the store."""
        self.store.commits_until_crash, self.store.crashes_after_writing = 0, False
        await self.stop()

    async def restart(self, hard=False):
        await (self.crash() if hard else self.stop())
        await self.start()

    def check(self):
        if self.broker.failure.done():
            raise self.broker.failure.result()

    async def skip(self, seconds):
        """Jump ahead, and let what falls due run."""
        self._skipped += seconds
        for _ in range(5):
            await asyncio.sleep(0)

    async def until(self, condition, step=0):
        """Wait, skipping `step` seconds between tries."""
        deadline = time.monotonic() + 30
        while not condition():
            self.check()
            assert time.monotonic() < deadline, f"waited in vain for the condition at {condition.__code__}"
            await self.skip(step)
            await asyncio.sleep(0.001)

    async def stored(self):
        done = []
        self.session.after_commit(lambda: done.append(True))
        await self.until(lambda: done)

    def declare(self, name="q", fanout=False, **settings):
        self.session.declare_queue(name, QueueSettings(**settings))
        if fanout:
            self.session.bind(Binding("amq.fanout", name))

    async def publish(self, numbers, queue="q", size=16, per_commit=1000, **fields):
        for count, number in enumerate(numbers, 1):
            self.session.publish(message(number, queue, size, **fields))
            if not count % per_commit:
                await self.stored()
        await self.stored()

    def depth(self, queue="q"):
        return self.session.inspect_queue(queue).messages

    async def drain(self, queue="q"):
        """The numbers of all that waits, acknowledged and committed."""
        collector = Collector()
        subscription = self.session.subscribe(queue, collector, ConsumeOptions(auto_ack=True))
        await self.until(lambda: not self.depth(queue))
        subscription.close()
        await self.stored()
        return collector.numbers

    async def rows(self, kind):
        """The committed rows of one kind."""
        await self.fold()
        return await self.broker._context.journal.on_store_thread(
            lambda: dict(self.store.inner.scan(kind, kind + rows.LAST_NUMBER))
        )

    async def fold(self):
        journal = self.broker._context.journal
        if journal.tail.size and not (self.store.is_full or journal.failure.done()):
            journal.fold()
            await self.stored()

    async def bytes_in(self, kind):
        return sum(map(len, (await self.rows(kind)).values()))

    async def assert_empty(self):
        await self.stored()
        assert self.broker.backpressure.resident == self.broker.uncommitted == 0
        for kind in (rows.PAGE_SUMMARY, rows.PAGE_ENTRIES, rows.SPARSE, rows.BLOCK):
            assert list(await self.rows(kind)) == []
