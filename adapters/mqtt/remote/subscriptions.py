"""The subscriptions of the one session that all links from an MQTT remote share, and which links a message is for."""

import asyncio
import logging
import zlib
from collections.abc import Container, Iterable, Sequence
from datetime import UTC, datetime
from itertools import zip_longest
from typing import Final

from msgspec import Struct, msgpack
from msgspec.structs import replace

from adapters.link.checkpoints import Checkpoints
from adapters.link.specs import SourceSpec
from adapters.mqtt.codec import TopicFilter
from adapters.mqtt.codes import FAILURE, MAX_PACKET_ID, MAX_VARINT, NEVER_EXPIRES
from adapters.mqtt.fields import shown
from adapters.mqtt.remote.connection import MqttClient, reason_text
from adapters.mqtt.remote.descriptor import MqttEndOptions
from broker.model.topic_syntax import LITERAL, ONE, swap_separators
from broker.model.topics import TopicTrie

log = logging.getLogger("crossdock.links")

_SHARED: Final = b"$share/"
_WILDCARDS: Final = (b"+", b"#")
_FORMER_KEPT: Final = 1000
_SEND_RETAINED: Final = 0
_SEND_RETAINED_IF_NEW: Final = 1
_SUBSCRIBE_OVERHEAD: Final = 16  # bytes of the packet besides the filter, at most
_SESSION_LOST: Final = "the remote had lost this site's session, and with it any messages that waited there"


class _Subscription(Struct):
    qos: int
    links: list[str]
    granted: int = 0
    parts: list[bytes] = []  # the links' own filters, where it stands for several


class _Record(Struct):
    """The checkpoint that lists the session's subscriptions. MQTT has no way to ask a broker what a session holds."""

    client_id: str
    confirmed_by: str = ""  # the address and dialect in which `held` is known to be true
    held: dict[bytes, _Subscription] = {}  # by filter, oldest first
    former: dict[int, list[str]] = {}  # the links of withdrawn filters, whose messages may still wait at the broker
    assigned_id: str = ""  # what the broker gave in place of `client_id`
    takes_window: bool = True  # whether to name a Receive Maximum


def _identifier(text: bytes) -> int:
    """A filter's subscription identifier.

    It is the same at every start, since waiting messages carry it. The topic is checked too, so a clash is harmless.
    """
    return zlib.crc32(text) % MAX_VARINT + 1


class Subscriptions:
    """Keeps the remote's session subscribed to what the links ask for. Links go by their lasting names here."""

    def __init__(self, remote: str, client_id: str, sources: Sequence[SourceSpec], checkpoints: Checkpoints) -> None:
        self._remote = remote
        self._checkpoints = checkpoints
        self._name = f"mqtt session/{remote}"
        stored = checkpoints.get(self._name)
        record = msgpack.decode(stored, type=_Record) if stored else _Record(client_id)
        self._record = record if record.client_id == client_id else _Record(client_id)
        self._filters: dict[bytes, _Subscription] = {}  # as the links have them
        self._patterns: TopicTrie[tuple[str, bytes]] = TopicTrie()
        for spec in sources:
            link = spec.lasting_name
            for key in spec.keys:
                text = _filter_of(key)
                wanted = self._filters.setdefault(text, _Subscription(0, []))
                wanted.qos = max(wanted.qos, MqttEndOptions.of(spec).qos)
                if link not in wanted.links:
                    wanted.links.append(link)
                self._patterns.add(key.split(b".", 2)[-1] if text.startswith(_SHARED) else key, (link, text))
        self._wanted = self._filters  # what to subscribe to
        self._widened: list[bytes] = []  # those of them that no link has
        self._known = {_identifier(text) for text in self._filters}
        for text, held in self._record.held.items():
            if text not in self._filters:
                self._record.former[_identifier(text)] = held.links
        self._record.former = dict(list(self._record.former.items())[-_FORMER_KEPT:])
        self._unsure: set[bytes] = set()
        self.refusals: dict[bytes, int] = {}  # by filter, the code of its SUBACK
        self._unsupported: dict[bytes, str] = {}  # by filter, the limit in the CONNACK that rules it out
        self._expiry = NEVER_EXPIRES
        self._loss = ""  # of the session, when that last happened
        self._lock = asyncio.Lock()
        self._ages: dict[bytes, int] = {}
        self.revision = 0  # changes when `links_for` may answer differently

    @property
    def client_id(self) -> str:
        return self._record.assigned_id or self._record.client_id

    @property
    def window(self) -> int:
        """The Receive Maximum to ask for, or 0 for none.

        Without one, Mosquitto sends only twenty at a time, and drops a burst. With one, Artemis counts the messages of
        dead connections against it, and stops for good.
        """
        return MAX_PACKET_ID if self._record.takes_window else 0

    @property
    def can_watch_gaps(self) -> bool:
        """Only QoS 1 has packet ids. The watch reads `$SYS`, and must not disturb a link that does."""
        filters = self._filters
        return any(each.qos for each in filters.values()) and not any(text.startswith(b"$SYS/") for text in filters)

    def is_surplus(self, topic: bytes) -> bool:
        """For a message that no link wants: whether we asked for it all the same, by joining filters."""
        return any(matches(text, topic) for text in self._widened)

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
        """Makes the next connection subscribe again, since the session may have been emptied unseen."""
        if self._record.confirmed_by:
            self._record.confirmed_by = ""
            self._save()

    def begin(self, connection: MqttClient) -> None:
        record = self._record
        if record.held and not connection.has_session:
            log.warning("remote %s: %s", self._remote, _SESSION_LOST)
            self._loss = (
                f"at {datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC {_SESSION_LOST}; let it keep sessions, as Mosquitto"
                " does with `persistence true`"
            )
            record.held, record.former = {}, {}
        record.assigned_id = connection.connack_text("AssignedClientIdentifier") or record.assigned_id
        record.takes_window = connection.may_be_mosquitto or not connection.is_v5
        self._save()
        self._expiry = connection.connack("SessionExpiryInterval", NEVER_EXPIRES)
        self._unsupported = {text: why for text in self._filters if (why := _why_unsupported(connection, text))}
        self.refusals = {}
        self._choose(connection)
        # Before MQTT 5, subscribing again brings all retained messages again, so it is done only when in doubt.
        is_sure = not connection.is_v5 and record.confirmed_by == _address_and_dialect(connection)
        self._unsure = set() if is_sure else set(record.held)
        self._rank()

    async def bring_up_to_date(self, connection: MqttClient) -> None:
        """Subscribes to what is missing, then withdraws what no link wants. Returns early if the connection ends."""
        async with self._lock:
            tried: set[bytes] = set()
            # A refusal of a joined filter brings its parts back, and so a further round.
            while missing := [text for text in self._wanted if text not in tried and self._is_missing(text)]:
                tried.update(missing)
                answers = await _answers({text: self._subscribe(connection, text) for text in missing})
                if connection.error is not None:
                    return
                self._take_answers(answers)
                self._choose(connection)
            held = self._record.held
            answers = await _answers({text: connection.unsubscribe(text) for text in held if text not in self._wanted})
            if connection.error is not None:
                return
            for text, code in answers.items():
                if code < FAILURE:
                    del held[text]
            for text, wanted in self._wanted.items():
                if text in held:
                    held[text] = replace(wanted, granted=held[text].granted)
            self._rank()
            self._record.confirmed_by = _address_and_dialect(connection)
            self._save()

    def refusal(self, link: str) -> str:
        """Why one of the link's filters brings nothing, if so."""
        for text, why in self._unsupported.items():
            if link in self._filters[text].links:
                return f"the subscription to {shown(text)} is not possible: {why}"
        for text, code in self.refusals.items():
            if text in self._filters and link in self._filters[text].links:
                return f"the subscription to {shown(text)} was refused: {reason_text(code)}"
        return ""

    def warnings(self, link: str) -> list[str]:
        """How the link's messages have been lost at the remote, or can be."""
        found = [self._loss] if self._loss else []
        if not self._expiry:
            found.append("the remote keeps no session, so what is published while the line is down is lost")
        elif self._expiry < NEVER_EXPIRES:
            found.append(
                f"the remote keeps this site's session for only {self._expiry} s, so a longer outage loses what waits"
                " there; raise its limit on session expiry"
            )
        for text, held in self._record.held.items():
            if held.granted < held.qos and link in held.links:
                return [*found, f"the remote grants only QoS 0 for {shown(text)}, so messages can be lost"]
        return found

    def _choose(self, connection: MqttClient) -> None:
        """Chooses what to subscribe to. Without identifiers, overlapping filters' copies pass for new messages."""
        filters = {text: each for text, each in self._filters.items() if text not in self._unsupported}
        if connection.has_identifiers:
            self._wanted, self._widened = filters, []
            return
        self._wanted = {}
        for cover, parts in disjoint(filters, self.refusals).items():
            links = list(dict.fromkeys(link for part in parts for link in filters[part].links))
            self._wanted[cover] = _Subscription(max(filters[part].qos for part in parts), links, 0, parts)
        self._widened = [text for text in self._wanted if text not in filters]

    def _take_answers(self, codes: dict[bytes, int]) -> None:
        held = self._record.held
        for text, code in codes.items():
            self._unsure.discard(text)
            if code >= FAILURE:
                self.refusals[text] = code
                held.pop(text, None)
            else:
                self.refusals.pop(text, None)
                held[text] = replace(self._wanted[text], granted=code)
        self._rank()

    def _rank(self) -> None:
        self._ages = {text: age for age, text in enumerate({**self._record.held, **self._filters})}
        self.revision += 1

    def _is_missing(self, text: bytes) -> bool:
        return text in self._unsure or self._has_new_link(text) or self._record.held[text].qos != self._wanted[text].qos

    def _has_new_link(self, text: bytes) -> bool:
        held, wanted = self._record.held.get(text), self._wanted[text]
        return held is None or not (set(held.links) >= set(wanted.links) and {text, *held.parts} >= set(wanted.parts))

    def _subscribe(self, connection: MqttClient, text: bytes) -> asyncio.Future[int]:
        handling = _SEND_RETAINED if self._has_new_link(text) else _SEND_RETAINED_IF_NEW
        no_local = not text.startswith(_SHARED)  # there it is a protocol error
        return connection.subscribe(
            TopicFilter(text, self._wanted[text].qos, no_local, True, handling), _identifier(text)
        )

    def _save(self) -> None:
        encoded = msgpack.encode(self._record) if self._record.held or self._record.former else None
        if encoded != self._checkpoints.get(self._name):
            self._checkpoints.set(self._name, encoded)


async def _answers(requests: dict[bytes, asyncio.Future[int]]) -> dict[bytes, int]:
    return {text: await request for text, request in requests.items()}


def _why_unsupported(connection: MqttClient, text: bytes) -> str:
    """A broker may hang up on a SUBSCRIBE that its CONNACK ruled out, which would stop every link."""
    if text.startswith(_SHARED) and not connection.connack("SharedSubscriptionAvailable", 1):
        return "the remote has no shared subscriptions; take `$share/GROUP/` off the `topic`"
    if _has_wildcard(text) and not connection.connack("WildcardSubscriptionAvailable", 1):
        return "the remote allows no wildcards; list each `topic`"
    if len(text) + _SUBSCRIBE_OVERHEAD > (limit := connection.connack("MaximumPacketSize", MAX_VARINT)):
        return f"the remote allows packets of only {limit} bytes"
    return ""


def _address_and_dialect(connection: MqttClient) -> str:
    return f"{connection.url.address} {connection.dialect.name}"


def _filter_of(binding_key: bytes) -> bytes:
    """A binding key as a topic filter. The route file allows only keys that MQTT can spell."""
    levels = [b"+" if word == ONE else word.removeprefix(LITERAL) for word in binding_key.split(b".")]
    return swap_separators(b".".join(levels))


def _has_wildcard(text: bytes) -> bool:
    return any(level in _WILDCARDS for level in text.split(b"/"))


def matches(text: bytes, topic: bytes) -> bool:
    return bool(_cover(text.split(b"/"), topic.split(b"/")))


def disjoint(filters: Iterable[bytes], refused: Container[bytes] = ()) -> dict[bytes, list[bytes]]:
    """Joins filters that overlap into the narrowest that covers them, unless that is `refused`. Lists those of each."""
    joined: dict[bytes, list[bytes]] = {}
    levels: dict[bytes, list[bytes]] = {}  # of those that others may join
    for text in filters:
        parts = [text]
        while not text.startswith(_SHARED):  # a group's share of the messages is another matter
            own = text.split(b"/")
            covers = ((other, _cover(own, theirs)) for other, theirs in levels.items())
            found = next(((other, cover) for other, cover in covers if cover and cover not in refused), None)
            if found is None:
                levels[text] = own
                break
            other, text = found
            parts = joined.pop(other) + parts
            del levels[other]
        joined[text] = parts
    return joined


def _cover(one: list[bytes], other: list[bytes]) -> bytes:
    """The narrowest filter that covers two, or nothing if no topic matches both."""
    if one[0] != other[0] and (one[0].startswith(b"$") or other[0].startswith(b"$")):
        return b""
    cover: list[bytes] = []
    for mine, theirs in zip_longest(one, other):
        if b"#" in (mine, theirs):
            return b"/".join([*cover, b"#"])
        if mine is None or theirs is None or (mine != theirs and b"+" not in (mine, theirs)):
            return b""
        cover.append(mine if mine == theirs else b"+")
    return b"/".join(cover)
