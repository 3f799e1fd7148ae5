"""The three spellings of one topic space. The core holds keys and patterns in the `key` spelling."""

from enum import Enum
from typing import Final

ONE: Final = b"*"
REST: Final = b"#"
# In a pattern, this prefix makes the word `*` or `#` stand for itself. No MQTT topic or NATS subject holds a NUL.
LITERAL: Final = b"\0"

_SWAP_SEPARATORS: Final = bytes.maketrans(b"/.", b"./")


class TopicSyntax(Enum):
    """How a name is written: as an AMQP key, an MQTT topic or a NATS subject."""

    KEY = "key"
    TOPIC = "topic"
    SUBJECT = "subject"


def swap_separators(name: bytes) -> bytes:
    """Turn an MQTT topic into a key, or a key into a topic. Swapping, unlike replacing, is reversible."""
    return name.translate(_SWAP_SEPARATORS)


def respell(name: bytes, syntax: TopicSyntax) -> bytes:
    """Turn a name without wildcards from this spelling into a key, or a key into this spelling."""
    return swap_separators(name) if syntax is TopicSyntax.TOPIC else name


def wildcards(syntax: TopicSyntax) -> tuple[bytes, bytes]:
    """The words that stand for one level and for the rest."""
    if syntax is TopicSyntax.TOPIC:
        return b"+", b"#"
    return (b"*", b">") if syntax is TopicSyntax.SUBJECT else (ONE, REST)


def to_key_pattern(pattern: bytes, syntax: TopicSyntax) -> bytes:
    """Translate a pattern, already known to be valid in its own spelling, into a binding key."""
    if syntax is TopicSyntax.KEY:
        return pattern
    one, rest = wildcards(syntax)
    words: list[bytes] = []
    for word in respell(pattern, syntax).split(b"."):
        if word == one:
            words.append(ONE)
        elif word == rest:
            words.extend((ONE, REST) if syntax is TopicSyntax.SUBJECT else (REST,))
        else:
            words.append(LITERAL + word if word in (ONE, REST) else word)
    return b".".join(words)
