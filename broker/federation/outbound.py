"""One federated exchange, and the buffers in which it keeps what other sites want from it."""

from collections.abc import Iterable
from typing import Final

from msgspec import msgpack

from broker.federation.interest import Interest
from broker.federation.seen import SeenSet
from broker.model.federation import (
    EVERYTHING,
    TOPIC,
    UNLIMITED_REACH,
    Changes,
    DownstreamRecord,
    InterestPath,
    arguments_in,
    has_passed,
    narrowed,
)
from broker.model.header_match import HeaderIndex
from broker.model.key_index import KeyIndex, index_cost
from broker.model.message import FederationKind, Message
from broker.model.properties import properties_of
from broker.model.settings import Federating
from broker.model.topics import TopicTrie
from broker.store.records import Records

DOWNSTREAM_RECORD: Final = "feed"
INTEREST_RECORD: Final = "want"
# Past this, a site is taken to want everything, which costs bytes on the line but loses nothing.
MAX_SELECTORS: Final = 200_000
_CACHE_BYTES: Final = 2 << 20
_CACHED_KEY_BYTES: Final = 200


class Downstream:
    """The sending side of one federation link. `name` is that of its buffer."""

    def __init__(self, federated: "FederatedExchange", name: str, record: DownstreamRecord) -> None:
        self.federated = federated
        self.name = name
        self.record = record
        self.selectors: Changes = {}  # what the receiving site wants
        self.limited_selectors = 0  # those on whose path some link has `max_hops`
        self.lacks_retained = False  # the buffer may have refused a retained value
        self._patterns: TopicTrie[bytes] = TopicTrie()
        for pattern in record.options.patterns:
            self._patterns.add(pattern, pattern)

    def carries(self, keys: Iterable[bytes]) -> bool:
        options = self.record.options
        return not options.only_replies and (not options.patterns or any(map(self._patterns.match, keys)))

    def may_take(self, message: Message) -> bool:
        header, max_hops = message.federation_header, self.record.options.max_hops
        if header is None or not header.hops:
            return True
        if max_hops is not None and header.hops >= max_hops:
            return False
        # A site that was wiped needs even its own retained values back. Their versions keep them from circling.
        if header.kind is FederationKind.SNAPSHOT:
            return not message.path or message.path[-1].site != self.record.peer
        return not has_passed(message, self.record.peer)


class FederatedExchange:
    """An exchange that other sites take messages from, with an index of what each wants."""

    def __init__(self, records: Records, site: str, vhost: str, exchange: str) -> None:
        self.interest = Interest(site)
        self.seen = SeenSet(records, vhost, exchange)
        self.downstreams: dict[str, Downstream] = {}
        self._records = records
        self._vhost = vhost
        self._by_topic: TopicTrie[tuple[Downstream, bytes]] = TopicTrie()
        self._by_headers: HeaderIndex[tuple[Downstream, bytes]] = HeaderIndex()
        self._cache: dict[bytes, list[Downstream]] = {}
        self._cached_keys = KeyIndex()
        self._cache_bytes = 0

    @property
    def counts_hops(self) -> bool:
        """Whether a copy with fewer hops might get further than one with more."""
        return any(downstream.limited_selectors for downstream in self.downstreams.values())

    def wanting(self, message: Message, is_retained: bool = False) -> list[Downstream]:
        if is_retained or self._by_headers.entries or message.more_keys:
            keys = (message.key, *message.more_keys)
            if is_retained:
                return [downstream for downstream in self.downstreams.values() if downstream.carries(keys)]
            return self._match(message, keys)
        downstreams = self._cache.get(message.key)
        if downstreams is None:
            if self._cache_bytes > _CACHE_BYTES:
                self._clear_cache()
            downstreams = self._cache[message.key] = self._match(message, (message.key,))
            self._cached_keys.add(message.key)
            self._cache_bytes += _CACHED_KEY_BYTES + len(message.key) + index_cost(message.key) + 8 * len(downstreams)
        return downstreams

    def save(self, downstream: Downstream) -> None:
        self._records.put(
            DOWNSTREAM_RECORD, msgpack.encode((self._vhost, downstream.name)), msgpack.encode(downstream.record)
        )

    def remove(self, downstream: Downstream) -> None:
        self.set_interest(downstream, dict.fromkeys(downstream.selectors, ()))
        del self.downstreams[downstream.name]
        self._records.put(DOWNSTREAM_RECORD, msgpack.encode((self._vhost, downstream.name)), None)

    def set_interest(self, downstream: Downstream, changes: Changes, save: bool = True) -> None:
        for selector, paths in changes.items():
            if paths and selector not in downstream.selectors and len(downstream.selectors) >= MAX_SELECTORS:
                selector = EVERYTHING
            if paths != downstream.selectors.get(selector, ()):
                self._set_selector(downstream, selector, paths)
                if save:
                    key = msgpack.encode((self._vhost, downstream.name, selector))
                    self._records.put(INTEREST_RECORD, key, msgpack.encode(paths) if paths else None)

    def _set_selector(self, downstream: Downstream, selector: bytes, paths: tuple[InterestPath, ...]) -> None:
        options, before = downstream.record.options, downstream.selectors.pop(selector, ())
        if paths:
            downstream.selectors[selector] = paths
        if bool(paths) != bool(before):
            self._index(downstream, selector, bool(paths))
        downstream.limited_selectors += _is_limited(paths, options) - _is_limited(before, options)
        onward = [] if options.only_replies else [_one_hop_earlier(path, options.max_hops) for path in paths]
        for part in narrowed(selector, options.patterns):
            self.interest.learn(part, (downstream, selector), onward)

    def _index(self, downstream: Downstream, selector: bytes, is_wanted: bool) -> None:
        item, arguments = (downstream, selector), arguments_in(selector)
        # A selector from a later version is taken for everything.
        pattern = (selector if selector.startswith(TOPIC) else EVERYTHING)[1:]
        if arguments is None:
            (self._by_topic.add if is_wanted else self._by_topic.remove)(pattern, item)
            for key in self._cached_keys.matching(pattern):
                del self._cache[key]
                self._cached_keys.discard(key)
        elif is_wanted:
            self._by_headers.add(arguments, item)
        else:
            self._by_headers.remove(item)

    def _match(self, message: Message, keys: tuple[bytes, ...]) -> list[Downstream]:
        downstreams = dict.fromkeys(downstream for key in keys for downstream, _ in self._by_topic.match(key))
        if self._by_headers.entries:
            for downstream, _ in self._by_headers.match(properties_of(message).headers):
                downstreams[downstream] = None
        return [downstream for downstream in downstreams if downstream.carries(keys)]

    def _clear_cache(self) -> None:
        self._cache, self._cached_keys, self._cache_bytes = {}, KeyIndex(), 0


def _is_limited(paths: tuple[InterestPath, ...], options: Federating) -> bool:
    return any(path.reach < UNLIMITED_REACH or options.max_hops is not None for path in paths)


def _one_hop_earlier(path: InterestPath, max_hops: int | None) -> InterestPath:
    reach = path.reach if max_hops is None else min(path.reach, max_hops)
    return path if reach >= UNLIMITED_REACH else InterestPath(path.sites, max(reach - 1, 0))
