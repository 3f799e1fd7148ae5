"""The subscriptions of the one session that all links from an MQTT remote share, and which links a message is for."""

import asyncio
import logging
import zlib
from collections.abc import Sequence
from typing import Final

from msgspec import Struct, msgpack

from adapters.ends.home import Bookmarks
from adapters.ends.specs import SourceSpec
from adapters.mqtt.codec import Wish
from adapters.mqtt.codes import FAILURE, MAX_VARINT
from adapters.mqtt.fields import shown
from adapters.mqtt.remote_connection import Connection, reason_text
from broker.spelling import LITERAL, ONE, swap_separators
from broker.topics import TopicTrie

log = logging.getLogger("crossdock.links")

_SHARED: Final = b"$share"
_FORMER_KEPT: Final = 1000
_SEND_RETAINED: Final = 0
_SEND_RETAINED_IF_NEW: Final = 1
_SESSION_LOST: Final = "the remote had lost this site's session, and with it any messages that waited there"


class _Subscription(Struct):
    qos: int
    links: list[str]
    granted: int = 0


class _Record(Struct):
    """MQTT has no way to ask a broker what a session holds."""

    client_id: str
    confirmed_by: str = ""  # the address and dialect in which `held` is known to be true
    held: dict[bytes, _Subscription] = {}  # by filter, oldest first
    former: dict[int, list[str]] = {}  # the links of withdrawn filters, whose messages may still wait at the broker


def _filter_of(binding_key: bytes) -> bytes:
    """The route file allows only keys that MQTT can spell."""
    levels = [b"+" if word == ONE else word.removeprefix(LITERAL) for word in binding_key.split(b".")]
    return swap_separators(b".".join(levels))


def _identifier(text: bytes) -> int:
    """The same at every start, since waiting messages carry it. The topic is checked too, so a clash is harmless."""
    return zlib.crc32(text) % MAX_VARINT + 1


class Subscriptions:
    def __init__(self, remote: str, client_id: str, sources: Sequence[SourceSpec], bookmarks: Bookmarks) -> None:
        self._remote = remote
        self._bookmarks = bookmarks
        self._name = f"mqtt session/{remote}"
        stored = bookmarks.get(self._name)
        record = msgpack.decode(stored, type=_Record) if stored else _Record(client_id)
        self._record = record if record.client_id == client_id else _Record(client_id)
        self._wanted: dict[bytes, _Subscription] = {}
        self._patterns: TopicTrie[tuple[str, bytes]] = TopicTrie()
        for spec in sources:
            for key in spec.keys:
                text = _filter_of(key)
                wanted = self._wanted.setdefault(text, _Subscription(0, []))
                wanted.qos = max(wanted.qos, spec.qos)
                if spec.link not in wanted.links:
                    wanted.links.append(spec.link)
                pattern = key.split(b".", 2)[-1] if key.startswith(_SHARED + b".") else key
                self._patterns.add(pattern, (spec.link, text))
        self._known = {_identifier(text) for text in self._wanted}
        for text, held in self._record.held.items():
            if text not in self._wanted:
                self._record.former[_identifier(text)] = held.links
        self._record.former = dict(list(self._record.former.items())[-_FORMER_KEPT:])
        self._unsure: set[bytes] = set()
        self._refusals: dict[bytes, int] = {}
        self._has_lost_session = False
        self._lock = asyncio.Lock()
        self._ages: dict[bytes, int] = {}
        self.revision = 0  # changes when `links_for` may answer differently

    def links_for(self, key: bytes, identifiers: tuple[int, ...]) -> list[str]:
        """A broker may send a copy for each subscription that matches. A link takes the one for its oldest filter."""
        leaders: dict[str, bytes] = {}
        for link, text in sorted(self._patterns.match(key), key=lambda found: self._ages[found[1]]):
            if not (key.startswith(b"$") and text.startswith((b"+", b"#"))):
                leaders.setdefault(link, text)
        links = [link for link, text in leaders.items() if not identifiers or _identifier(text) in identifiers]
        for identifier in identifiers:
            if identifier not in self._known:
                heirs = self._record.former.get(identifier, leaders)
                links += [link for link in heirs if link in leaders and link not in links]
        return links

    def doubt(self) -> None:
        if self._record.confirmed_by:
            self._record.confirmed_by = ""
            self._save()

    def begin(self, connection: Connection) -> None:
        record = self._record
        self._has_lost_session = bool(record.held) and not connection.has_session
        if self._has_lost_session:
            log.warning("remote %s: %s", self._remote, _SESSION_LOST)
            record.held, record.former = {}, {}
            self._save()
        # Before MQTT 5, subscribing again brings all retained messages again, so it is done only when in doubt.
        is_sure = not connection.is_v5 and record.confirmed_by == _witness(connection)
        self._unsure = set() if is_sure else set(self._wanted)
        self._refusals = {}
        self._rank()

    async def bring_up_to_date(self, connection: Connection) -> None:
        """Subscribes to what is missing, then withdraws what no link wants. Returns early if the connection ends."""
        async with self._lock:
            if connection.error is not None:
                return
            held = self._record.held
            asked = {text: self._subscribe(connection, text) for text in self._wanted if self._is_missing(text)}
            withdrawn = {text: connection.unsubscribe(text) for text in held if text not in self._wanted}
            if asked or withdrawn:
                await asyncio.wait([*asked.values(), *withdrawn.values()])
            if connection.error is not None:
                return
            self._refusals = {text: answer.result() for text, answer in asked.items() if answer.result() >= FAILURE}
            for text, wanted in self._wanted.items():
                if text in self._refusals:
                    held.pop(text, None)
                else:
                    granted = asked[text].result() if text in asked else held[text].granted
                    held[text] = _Subscription(wanted.qos, wanted.links, granted)
            for text, answer in withdrawn.items():
                if answer.result() < FAILURE:
                    del held[text]
            self._unsure.clear()
            self._rank()
            self._record.confirmed_by = _witness(connection)
            self._save()

    def refusal(self, link: str) -> str:
        for text, code in self._refusals.items():
            if link in self._wanted[text].links:
                return f"the subscription to {shown(text)} was refused: {reason_text(code)}"
        return ""

    def warning(self, link: str) -> str:
        for text, held in self._record.held.items():
            if link in held.links and held.granted < held.qos:
                return f"the remote grants only QoS 0 for {shown(text)}, so messages can be lost"
        return _SESSION_LOST if self._has_lost_session else ""

    def _rank(self) -> None:
        self._ages = {text: age for age, text in enumerate({**self._record.held, **self._wanted})}
        self.revision += 1

    def _is_missing(self, text: bytes) -> bool:
        return text in self._unsure or self._has_new_link(text) or self._record.held[text].qos != self._wanted[text].qos

    def _has_new_link(self, text: bytes) -> bool:
        held = self._record.held.get(text)
        return held is None or not set(held.links).issuperset(self._wanted[text].links)

    def _subscribe(self, connection: Connection, text: bytes) -> asyncio.Future[int]:
        handling = _SEND_RETAINED if self._has_new_link(text) else _SEND_RETAINED_IF_NEW
        no_local = not text.startswith(_SHARED + b"/")  # there it is a protocol error
        return connection.subscribe(Wish(text, self._wanted[text].qos, no_local, True, handling), _identifier(text))

    def _save(self) -> None:
        encoded = msgpack.encode(self._record) if self._record.held or self._record.former else None
        if encoded != self._bookmarks.get(self._name):
            self._bookmarks.set(self._name, encoded)


def _witness(connection: Connection) -> str:
    return f"{connection.url.address} {connection.dialect.name}"
