"""A session's topic filters, and the options with which each gets a message."""

from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from adapters.mqtt.codes import INVALID_FILTER, QUOTA_EXCEEDED, ProtocolError
from adapters.mqtt.fields import shown
from adapters.mqtt.topics import MAX_LEVELS, is_system
from broker.model.message import Message
from broker.model.topic_syntax import TopicSyntax, to_key_pattern
from broker.model.topics import TopicTrie

MAX_FILTERS: Final = 10_000
MAX_FILTER_BYTES: Final = 1 << 20

_FEW_FILTERS: Final = 32
SHARE_PREFIX: Final = b"$share/"
# No exchange can have such a name, so a message that names one was put in its queue by this adapter.
ADDRESSED: Final = "amq.mqtt."


class Grant(Struct, frozen=True, gc=False):
    """How one message goes to one client: the granted QoS, and the subscription's options."""

    qos: int
    keeps_retain: bool = False
    identifiers: tuple[int, ...] = ()
    leader: bytes = b""  # of the filters that match, the one whose live subscription delivers


# For what waited in the queue while its filter was withdrawn, or came by a binding that an operator made.
UNMATCHED: Final = Grant(1)


class SessionFilter:
    """A topic filter that a session has subscribed to, with its options. Raises ProtocolError for an invalid one."""

    __slots__ = ("grant", "hides_dollar", "is_shared", "is_system", "no_local", "pattern", "text")

    def __init__(self, text: bytes, qos: int, no_local: bool, keeps_retain: bool, identifier: int) -> None:
        self.text = text
        self.no_local = no_local
        self.grant = Grant(qos, keeps_retain, (identifier,) if identifier else (), text)
        self.is_shared = text.startswith(SHARE_PREFIX)
        topics = text
        if self.is_shared:
            group, _, topics = text[len(SHARE_PREFIX) :].partition(b"/")
            if not group or b"+" in group or b"#" in group:
                raise ProtocolError(INVALID_FILTER, f"the filter {shown(text)} is not `$share/GROUP/FILTER`")
        _check_levels(text, topics)
        self.pattern = to_key_pattern(topics, TopicSyntax.TOPIC)
        self.hides_dollar = topics.startswith((b"+", b"#"))
        self.is_system = is_system(self.pattern)

    def shows(self, key: bytes) -> bool:
        """For a key that matches the pattern."""
        return not key.startswith(b"$") or not (self.hides_dollar or is_system(key))

    def needs_binding(self) -> bool:
        return self.grant.qos > 0 and not (self.is_shared or self.is_system)


class SessionFilters:
    """All of a session's topic filters."""

    __slots__ = ("_bytes", "_common", "_index", "_owner", "by_text")

    def __init__(self, owner: str) -> None:
        self.by_text: dict[bytes, SessionFilter] = {}
        self._owner = owner
        self._bytes = 0
        self._common: Grant | None = None  # if it does not matter which filter matched
        self._index: TopicTrie[SessionFilter] | None = None  # made when first needed, which for most devices is never

    def check_room(self, text: bytes) -> None:
        is_full = len(self.by_text) >= MAX_FILTERS or self._bytes + len(text) > MAX_FILTER_BYTES
        if is_full and text not in self.by_text:
            limits = f"{MAX_FILTERS} subscriptions, and {MAX_FILTER_BYTES} bytes of filters"
            raise ProtocolError(QUOTA_EXCEEDED, f"a session may have {limits}")

    def add(self, new: SessionFilter) -> None:
        self.remove(new.text)
        self.by_text[new.text] = new
        self._bytes += len(new.text)
        self._find_common()
        if self._index is not None and not new.is_shared:
            self._index.add(new.pattern, new)

    def remove(self, text: bytes) -> None:
        old = self.by_text.pop(text, None)
        if old is None:
            return
        self._bytes -= len(text)
        self._find_common()
        if self._index is not None and not old.is_shared:
            self._index.remove(old.pattern, old)

    def match(self, key: bytes) -> list[SessionFilter]:
        """Leaving out the shared ones."""
        if self._index is None:
            self._index = TopicTrie()
            for each in self.by_text.values():
                if not each.is_shared:
                    self._index.add(each.pattern, each)
        return self._index.match(key)

    def choose(self, message: Message) -> Grant | None:
        """For a message that the core routed to this session. None if the client is not to see it."""
        key = message.key
        is_own = message.sender == self._owner and not message.origin
        if is_own or key.startswith(b"$"):
            found = [each for each in self.match(key) if each.shows(key) and not (is_own and each.no_local)]
            return merge(found) if found else None
        if self._common is not None:
            return self._common
        found = self.match(key)
        return merge(found) if found else UNMATCHED

    def _find_common(self) -> None:
        self._common = None
        if len(self.by_text) <= _FEW_FILTERS:
            grants = [each.grant for each in self.by_text.values() if not (each.is_shared or each.is_system)]
            # Live subscriptions must agree on a leader, so at QoS 0 it always matters which of several filters matched.
            kinds = {(grant.qos or grant.leader, grant.keeps_retain) for grant in grants}
            if len(kinds) == 1 and not any(grant.identifiers for grant in grants):
                self._common = grants[0]


def merge(overlapping: list[SessionFilter]) -> Grant:
    """One copy serves them all, at the highest QoS."""
    if len(overlapping) == 1:
        return overlapping[0].grant
    grants = [each.grant for each in overlapping]
    identifiers = tuple([identifier for grant in grants for identifier in grant.identifiers])
    keeps_retain = any(grant.keeps_retain for grant in grants)
    return Grant(max(grant.qos for grant in grants), keeps_retain, identifiers, grants[0].leader)


def addressed(message: Message, grant: Grant, ttl_ms: int) -> Message:
    """A copy that carries its grant through the session's queue, for one that is due to one filter alone."""
    return replace(message, exchange=address_of(grant), ttl_ms=ttl_ms)


def address_of(grant: Grant) -> str:
    numbers = (grant.qos, int(grant.keeps_retain), *grant.identifiers)
    return ADDRESSED + ".".join([str(number) for number in numbers])


def grant_within(message: Message) -> Grant:
    """The grant of a message made by `addressed`."""
    qos, keeps_retain, *identifiers = [int(word) for word in message.exchange[len(ADDRESSED) :].split(".")]
    return Grant(qos, bool(keeps_retain), tuple(identifiers))


def _check_levels(text: bytes, topics: bytes) -> None:
    levels = topics.split(b"/")
    if not topics:
        problem = "is empty"
    elif len(levels) > MAX_LEVELS:
        problem = f"has more than {MAX_LEVELS} levels"
    elif b"#" in levels[:-1]:
        problem = "goes on after `#`"
    elif any(len(level) > 1 and (b"+" in level or b"#" in level) for level in levels):
        problem = "has a wildcard within a level"
    else:
        return
    raise ProtocolError(INVALID_FILTER, f"the filter {shown(text)} {problem}")
