"""The last retained message of each key on amq.topic."""

from collections.abc import Sequence
from typing import Final

from msgspec import msgpack
from msgspec.structs import replace

from broker.model.memory_cost import memory_cost
from broker.model.message import Message, Version
from broker.model.topic_syntax import LITERAL, ONE, REST
from broker.model.topics import steps_of, words_of
from broker.runtime.context import Context

RECORD_KIND: Final = "retained"
# A site that was away for longer can bring a cleared value back.
TOMBSTONE_MS: Final = 30 * 86_400_000
_NODE_COST: Final = 300

NO_VERSION: Final[Version] = (-1, "")

_decode: Final = msgpack.Decoder(tuple[Message, int]).decode


class _Node:
    __slots__ = ("children", "expires", "message")

    def __init__(self) -> None:
        self.children: dict[bytes, _Node] = {}
        self.message: Message | None = None
        self.expires = 0


def _cost(message: Message) -> int:
    return memory_cost(message) + _NODE_COST * (message.key.count(b".") + 1)


class Retained:
    """One vhost's retained messages, in a tree by the words of their keys."""

    def __init__(self, context: Context, vhost: str) -> None:
        self._context = context
        self._vhost = vhost
        self._root = _Node()
        self._by_key: dict[bytes, _Node] = {}
        self._tombstones = 0
        self.keeps_tombstones = False  # a clear stays, as a message without a body, for other sites to learn of

    def __len__(self) -> int:
        return len(self._by_key) - self._tombstones

    def has_any(self) -> bool:
        return bool(self._by_key)

    def versioned(self, message: Message) -> Message:
        """Above the value that it replaces. The wall clock only ranks values of which neither knew the other."""
        if message.version is not None:
            return message
        clock = max(self._version_at(message.key)[0] + 1, self._context.clock.wall())
        return replace(message, version=(clock, self._context.site))

    def is_news(self, message: Message) -> bool:
        return message.version is None or message.version > self._version_at(message.key)

    def restore(self, record: bytes) -> None:
        self._put(*_decode(record))

    def has_room(self, message: Message) -> bool:
        node = self._by_key.get(message.key)
        freed = _cost(node.message) if node is not None and node.message is not None else 0
        fits = _cost(message) - freed <= max(self._context.backpressure.retained_room, 0)
        return fits or not message.body or not self.is_news(message)

    def pass_over(self, message: Message) -> None:
        """It is delivered, but has no room here. The value that it replaces must not pass for the current one."""
        self._clear(message.key)
        self._context.drops.count("not retained", "the full room for retained messages")

    def set(self, message: Message, is_shovelled: bool = False) -> None:
        """An empty body clears the key. A clear that a shovel copies stays too, for a site that may lose it."""
        if not self.is_news(message):
            return
        ttl_ms = message.ttl_ms
        if not message.body:
            self._clear(message.key)
            if not (self.keeps_tombstones or is_shovelled) or _cost(message) > self._context.backpressure.retained_room:
                return
            message, ttl_ms = replace(message, ttl_ms=-1), TOMBSTONE_MS
        expires = self._context.clock.now() + ttl_ms if ttl_ms >= 0 else 0
        self._put(message, expires)
        self._context.journal.pending_bytes += memory_cost(message)
        self._context.records.put_later(
            RECORD_KIND, msgpack.encode((self._vhost, message.key)), lambda: msgpack.encode((message, expires))
        )

    def match(self, pattern: bytes) -> list[Message]:
        """Each with what is left of its time to live."""
        return [message for message in self.with_clears([pattern]) if message.body]

    def with_clears(self, patterns: Sequence[bytes]) -> list[Message]:
        now = self._context.clock.now()
        found: list[Message] = []
        for node in dict.fromkeys(node for pattern in patterns for node in self._nodes(pattern)):
            message = node.message
            if message is None:
                continue
            if 0 < node.expires <= now:
                self._expire(message.key)
            elif node.expires and message.body:
                found.append(replace(message, ttl_ms=node.expires - now, amended=True))
            else:
                found.append(message)
        return found

    def drop_expired(self) -> None:
        now = self._context.clock.now()
        for key in [key for key, node in self._by_key.items() if 0 < node.expires <= now]:
            self._expire(key)

    def _nodes(self, pattern: bytes) -> list[_Node]:
        nodes = [self._root]
        for step in steps_of(pattern):
            if step == REST:
                seen = set(nodes)
                for node in nodes:  # grows as it goes
                    unseen = [child for child in node.children.values() if child not in seen]
                    seen.update(unseen)
                    nodes.extend(unseen)
            elif step == ONE:
                nodes = [child for node in nodes for child in node.children.values()]
            else:
                word = step.removeprefix(LITERAL)
                nodes = [node.children[word] for node in nodes if word in node.children]
        return nodes

    def _put(self, message: Message, expires: int) -> None:
        node = self._root
        for word in words_of(message.key):
            if word not in node.children:
                node.children[word] = _Node()
            node = node.children[word]
        self._context.backpressure.retained += _cost(message) - (0 if node.message is None else _cost(node.message))
        self._tombstones += (not message.body) - (node.message is not None and not node.message.body)
        node.message, node.expires = message, expires
        self._by_key[message.key] = node

    def _version_at(self, key: bytes) -> Version:
        node = self._by_key.get(key)
        return (node and node.message and node.message.version) or NO_VERSION

    def _expire(self, key: bytes) -> None:
        if (message := self._by_key[key].message) is not None and message.body:
            self._context.drops.count("expired")
        self._clear(key)

    def _clear(self, key: bytes) -> None:
        node = self._by_key.pop(key, None)
        if node is None or node.message is None:
            return
        self._context.backpressure.retained -= _cost(node.message)
        self._context.records.put(RECORD_KIND, msgpack.encode((self._vhost, key)), None)
        self._tombstones -= not node.message.body
        node.message = None
        words, nodes = words_of(key), [self._root]
        for word in words:
            nodes.append(nodes[-1].children[word])
        while words and nodes[-1].message is None and not nodes[-1].children:
            nodes.pop()
            del nodes[-1].children[words.pop()]
