"""Topics as keys and keys as topics, and the escaping of what MQTT's strings cannot hold."""

import re
from typing import Final

from adapters.mqtt.codes import INVALID_TOPIC, MAX_STRING, ProtocolError
from adapters.mqtt.fields import UNFIT_CHARACTERS, check_text, prefixed, shown
from broker.model.topic_syntax import swap_separators

MAX_LEVELS: Final = 201  # as in Mosquitto
EMPTY_KEY_TOPIC: Final = b"%"

_CACHED_NAMES: Final = 20_000
_CACHED_LENGTH: Final = 200
_UNFIT_IN_TEXT: Final = re.compile(f"[{UNFIT_CHARACTERS}]")
_UNFIT_IN_TOPIC: Final = re.compile(f"[+#{UNFIT_CHARACTERS}]")

_keys: Final[dict[bytes, bytes]] = {}
_fields: Final[dict[bytes, bytes]] = {}


def key_of(topic: bytes, what: str = "the topic") -> bytes:
    """Raises ProtocolError for what is no topic name."""
    key = _keys.get(topic)
    if key is None:
        check_text(topic, what)
        if not topic:
            raise ProtocolError(INVALID_TOPIC, f"{what} is empty")
        if b"+" in topic or b"#" in topic:
            raise ProtocolError(INVALID_TOPIC, f"{what} {shown(topic)} holds a wildcard")
        if topic.count(b"/") >= MAX_LEVELS:
            raise ProtocolError(INVALID_TOPIC, f"{what} {shown(topic)} has more than {MAX_LEVELS} levels")
        key = swap_separators(topic)
        _cache(_keys, topic, key)
    return key


def topic_of(key: bytes) -> bytes:
    """A valid topic name for any key."""
    text = swap_separators(key).decode(errors="surrogateescape")
    return cut(_UNFIT_IN_TOPIC.sub(_percent, text).encode()) or EMPTY_KEY_TOPIC


def topic_field(key: bytes) -> bytes:
    """The key's topic as it stands in a packet."""
    field = _fields.get(key)
    if field is None:
        field = prefixed(topic_of(key))
        _cache(_fields, key, field)
    return field


def is_system(key: bytes) -> bool:
    """Whether a key, or a filter spelt as one, is the site's own. Mosquitto's bridges report under `$SYS` too."""
    return key == b"$SYS" or (key.startswith(b"$SYS.") and not key.startswith(b"$SYS.broker.connection."))


def escaped(text: str) -> bytes:
    """Valid in an MQTT string, but for its length."""
    return _UNFIT_IN_TEXT.sub(_percent, text).encode()


def cut(text: bytes) -> bytes:
    """As many whole characters as one string can hold."""
    return text if len(text) <= MAX_STRING else text[:MAX_STRING].decode(errors="ignore").encode()


def _percent(match: re.Match[str]) -> str:
    stands_for_a_byte = 0xDC80 <= ord(match[0]) <= 0xDCFF
    raw = match[0].encode(errors="surrogateescape" if stands_for_a_byte else "surrogatepass")
    return "".join([f"%{byte:02X}" for byte in raw])


def _cache(cache: dict[bytes, bytes], name: bytes, value: bytes) -> None:
    if len(value) <= _CACHED_LENGTH:
        if len(cache) >= _CACHED_NAMES:
            cache.clear()
        cache[name] = value
