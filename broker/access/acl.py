"""What one user's grants allow in one vhost. These are pure questions; the `Authorizer` asks them and refuses."""

import fnmatch
import glob
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Final

from broker.model.identity import Grants, Right
from broker.model.regex_permissions import RegexPermissions, expanded, matcher, matches_everything
from broker.model.settings import TOPIC_EXCHANGE
from broker.model.topic_syntax import LITERAL, ONE, REST
from broker.model.topics import common_part, covers, literal_steps, steps_of

Steps = list[bytes]

EVERY_KEY: Final[Steps] = [REST]
# Stands for keys that only an expression can tell: the exchange is granted, but no pattern is within this one.
_SOME_KEYS: Final[Steps] = [LITERAL + b"\0"]
_DEFAULT_EXCHANGE: Final = "amq.default"
_DEEPEST_WILDCARD: Final = 16
_PLACEHOLDER: Final = re.compile(r"(\{user\}|\{client\})")
_KEY_PLACEHOLDER: Final = re.compile(_PLACEHOLDER.pattern.encode())
_CACHED_VERDICTS: Final = 32_768
_CACHED_KEY_BYTES: Final = 256
_CACHED_RIGHTS: Final = 1024


class _GlobGrant:
    def __init__(self, grants: Grants, user: str, client: str) -> None:
        names = {"{user}": user, "{client}": client}
        self.grants_topics = not grants.only_narrows
        self.globs = {
            Right.CONFIGURE: _globs(grants.configure, names),
            Right.WRITE: _globs(grants.write, names),
            Right.READ: _globs(grants.read, names),
        }
        self.patterns = {Right.WRITE: _patterns(grants.publish, names), Right.READ: _patterns(grants.subscribe, names)}
        self.personal = _patterns([key for key in grants.subscribe or () if _KEY_PLACEHOLDER.search(key)], names) or []

    def allows(self, right: Right, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, each) for each in self.globs[right])

    def allows_everything(self, right: Right) -> bool:
        keys = self.patterns.get(right)
        return "*" in self.globs[right] and (keys is None or EVERY_KEY in keys)


class _RegexGrant:
    def __init__(self, grant: RegexPermissions, user: str, client: str) -> None:
        names = grant.names
        self._names = {Right.CONFIGURE: names.configure, Right.WRITE: names.write, Right.READ: names.read}
        self.narrowing = {
            (right, each.exchange): expanded(expression, user, grant.vhosts[0], client)
            for each in grant.topics
            for right, expression in ((Right.WRITE, each.write), (Right.READ, each.read))
            if not matches_everything(expression)
        }
        self.is_everything = names.is_everything() and not self.narrowing

    def allows(self, right: Right, name: str) -> bool:
        return matcher(self._names[right])(name.encode(errors="surrogateescape"))

    def matches_key(self, right: Right, exchange: str, key: bytes) -> bool:
        """By a topic permission."""
        try:
            return matcher(self.narrowing.get((right, exchange), ""))(key) and self.allows(right, exchange)
        except ValueError:  # with this client's id in it, it is too long
            return False


class Acl:
    """One user's grants in one vhost, with its name and its client's filled in."""

    def __init__(self, grants: tuple[Grants, ...], vhost: str, user: str, client: str) -> None:
        globbed = [each for each in grants if not isinstance(each, RegexPermissions)]
        here = [each for each in globbed if any(fnmatch.fnmatchcase(vhost, name) for name in _globs(each.vhosts, {}))]
        self._grants = [_GlobGrant(each, user, client) for each in here]
        self._regex_grants = [
            _RegexGrant(each, user, client)
            for each in grants
            if isinstance(each, RegexPermissions) and vhost in each.vhosts
        ]

    def allows(self, right: Right, name: str) -> bool:
        return any(grant.allows(right, name) for grant in self._grants) or self._matches_name(right, name)

    def has_vhost(self) -> bool:
        return bool(self._grants or self._regex_grants)

    def is_everything(self) -> bool:
        """Whether every name and every key is granted, for each right."""
        return any(grant.is_everything for grant in self._regex_grants) or all(
            any(grant.allows_everything(right) for grant in self._grants) for right in Right
        )

    def allows_every_name(self, right: Right) -> bool:
        """By way of the default exchange."""
        return any("*" in grant.globs[right] for grant in self._grants) or self._matches_name(right, _DEFAULT_EXCHANGE)

    def allows_sending_to(self, queue: str) -> bool:
        """A regular-expression permission grants the default exchange whole or not at all, as on RabbitMQ."""
        return any(grant.allows(Right.WRITE, queue) for grant in self._grants) or self.allows_every_name(Right.WRITE)

    def matches_key(self, right: Right, exchange: str, key: bytes) -> bool:
        """Whether a topic permission matches the key, or the text of a binding key."""
        return any(grant.matches_key(right, exchange, key) for grant in self._regex_grants)

    def matches_a_pattern_for(self, exchange: str, key: bytes) -> bool:
        """A topic permission may name just the binding key, such as `a.#`, and must then let `a.b` be heard."""
        if not any((Right.READ, exchange) in grant.narrowing for grant in self._regex_grants):
            return False
        words = key.split(b".", _DEEPEST_WILDCARD)
        patterns = [[*words[:at], REST] for at in range(len(words) + 1)]
        patterns += [[*words[:at], ONE, *words[at + 1 :]] for at in range(min(len(words), _DEEPEST_WILDCARD))]
        return any(self.matches_key(Right.READ, exchange, b".".join(pattern)) for pattern in patterns)

    def _matches_name(self, right: Right, name: str) -> bool:
        return any(grant.allows(right, name) for grant in self._regex_grants)

    def patterns(self, right: Right, exchange: str, is_topic: bool) -> list[Steps]:
        """The keys that it may write to this exchange, or read from it."""
        found: list[Steps] = []
        for grant in self._grants:
            narrowing = grant.patterns[right] if is_topic else None
            is_by_pattern = exchange == TOPIC_EXCHANGE and narrowing is not None and grant.grants_topics
            if is_by_pattern or grant.allows(right, exchange):
                found += [EVERY_KEY] if narrowing is None else narrowing
        for regexes in self._regex_grants:
            if regexes.allows(right, exchange):
                found.append(_SOME_KEYS if is_topic and (right, exchange) in regexes.narrowing else EVERY_KEY)
        return found

    def allows_key(self, right: Right, exchange: str, is_topic: bool, key: bytes) -> bool:
        """On the default exchange, the key names a queue."""
        if exchange and not is_topic:
            key = b""
        judge = _judge if len(key) > _CACHED_KEY_BYTES else _judge_cached
        return judge(self, right is Right.WRITE, exchange, is_topic, key)

    def is_personal(self, key: bytes) -> bool:
        """Whether `subscribe` grants the key by a pattern with this user's or client's name in it."""
        words = literal_steps(key)
        is_named = any(covers(steps, words) for grant in self._grants for steps in grant.personal)
        return is_named and self.allows_key(Right.READ, TOPIC_EXCHANGE, True, key)


def _judge(rights: Acl, writes: bool, exchange: str, is_topic: bool, key: bytes) -> bool:
    right = Right.WRITE if writes else Right.READ
    if not exchange:
        queue = key.decode(errors="surrogateescape")
        return rights.allows_sending_to(queue) if writes else rights.allows(right, queue)
    words = literal_steps(key)
    if any(steps is not _SOME_KEYS and covers(steps, words) for steps in rights.patterns(right, exchange, is_topic)):
        return True
    return rights.matches_key(right, exchange, key) or (not writes and rights.matches_a_pattern_for(exchange, key))


# One cache for the site, so that its size does not grow with the number of connections.
_judge_cached: Final = lru_cache(_CACHED_VERDICTS)(_judge)
rights_of: Final = lru_cache(_CACHED_RIGHTS)(Acl)


def within(pattern: bytes, granted: Sequence[Steps]) -> list[bytes]:
    """Patterns for the granted part of `pattern`: just itself if it is granted whole."""
    wanted = steps_of(pattern)
    if any(steps is not _SOME_KEYS and covers(steps, wanted) for steps in granted):
        return [pattern]
    parts = (common_part(wanted, steps) for steps in granted if steps is not _SOME_KEYS)
    return list(dict.fromkeys(b".".join(part) for part in parts if part is not None))


def _globs(globs: Iterable[str], names: dict[str, str]) -> list[str]:
    """In fnmatch's form. One that needs a name which the session lacks grants nothing."""
    found = []
    for each in globs:
        parts = _PLACEHOLDER.split(each)
        if all(names.get(part) for part in parts[1::2]):
            found.append("".join(glob.escape(names[p]) if p in names else p.replace("[", "[[]") for p in parts))
    return found


def _patterns(keys: Iterable[bytes] | None, names: dict[str, str]) -> list[Steps] | None:
    """A name is one level of a topic. One that cannot be, such as `a/b`, grants nothing."""
    if keys is None:
        return None
    levels = {
        placeholder.encode(): name.replace(".", "/").encode(errors="surrogatepass")
        for placeholder, name in names.items()
        if name and "/" not in name and "\0" not in name
    }

    def filled(word: bytes) -> bytes:
        level = _KEY_PLACEHOLDER.sub(lambda found: levels[found[0]], word)
        return LITERAL + level if level != word and level in (ONE, REST) else level

    usable = (key for key in keys if all(found in levels for found in _KEY_PLACEHOLDER.findall(key)))
    return [[filled(word) for word in steps_of(key)] for key in usable]
