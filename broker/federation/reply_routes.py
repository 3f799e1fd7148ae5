"""The way back for replies. A request keeps its reply address, and each site that it passes remembers that."""

from collections.abc import Callable
from typing import Final

from msgspec import msgpack

from broker.model.clock import Clock
from broker.model.message import Message
from broker.model.properties import may_want_reply, properties_of
from broker.model.reply_addresses import TOPIC_AS_QUEUE, queue_behind, reply_as_queue
from broker.model.settings import TOPIC_EXCHANGE
from broker.store.records import Records

RECORD_KIND: Final = "reply address"
MAX_ADDRESSES: Final = 50_000
KEPT_MS: Final = 86_400_000
_MAX_ADDRESS_BYTES: Final = 1024
_MAX_LINKS_PER_ADDRESS: Final = 1000

Address = tuple[str, bytes]  # an exchange, the default one or amq.topic, and a key


def reply_address(message: Message, any_length: bool = False) -> Address | None:
    if not may_want_reply(message):
        return None
    properties = properties_of(message)
    if properties.reply_key and not queue_behind(properties.reply_key):
        address = TOPIC_EXCHANGE, properties.reply_key
    else:
        name = reply_as_queue(properties).encode(errors="surrogateescape")
        address = (TOPIC_EXCHANGE, name[len(TOPIC_AS_QUEUE) :]) if name.startswith(TOPIC_AS_QUEUE) else ("", name)
    return address if address[1] and (any_length or len(address[1]) <= _MAX_ADDRESS_BYTES) else None


class ReplyRoutes:
    """Reply addresses, each with some links by name.

    Those of queues are stored, since a request may wait in a queue across a restart. Those of topics are often new
    for each request, and are not.
    """

    def __init__(
        self, clock: Clock, records: Records, vhost: str, purpose: str, added: Callable[[Address], None]
    ) -> None:
        self.links: dict[Address, dict[str, str]] = {}
        self._clock = clock
        self._records = records
        self._owner = (vhost, purpose)
        self._added = added
        self._noted_at: dict[Address, int] = {}  # oldest first

    def note(self, address: Address, slot: str, link: str) -> None:
        """A later link in the same slot replaces the earlier."""
        now, links = self._clock.now(), self.links.get(address)
        if links is None:
            links = self.links[address] = {}
            self._added(address)
        elif links.get(slot) == link and now - self._noted_at[address] < KEPT_MS // 24:
            return
        links[slot] = link
        if len(links) > _MAX_LINKS_PER_ADDRESS:
            del links[next(iter(links))]
        self._noted_at.pop(address, None)
        self._noted_at[address] = now
        self._save(address, (now, links))
        if len(self.links) > MAX_ADDRESSES:
            self._forget_oldest(len(self.links) // 16)

    def rename(self, old: str, new: str) -> None:
        for address, links in self.links.items():
            if old in links.values():
                links.update({slot: new for slot, link in links.items() if link == old})
                self._save(address, (self._noted_at[address], links))

    def expire(self, now: int) -> None:
        while self._noted_at and now - next(iter(self._noted_at.values())) > KEPT_MS:
            self._forget_oldest(1)

    def restore(self, queue: bytes, noted_at: int, links: dict[str, str]) -> None:
        self._noted_at["", queue], self.links["", queue] = noted_at, links

    def _forget_oldest(self, count: int) -> None:
        for address in [address for address, _ in zip(self._noted_at, range(count), strict=False)]:
            del self.links[address], self._noted_at[address]
            self._save(address, None)

    def _save(self, address: Address, value: tuple[int, dict[str, str]] | None) -> None:
        if not address[0]:
            key = msgpack.encode((*self._owner, address[1]))
            self._records.put(RECORD_KIND, key, None if value is None else msgpack.encode(value))
