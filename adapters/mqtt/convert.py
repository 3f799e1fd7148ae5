"""A PUBLISH as a message, and a message's properties as MQTT 5 shows them.

In the MQTT format, `Message.properties` is the publisher's MQTT 5 properties less those that change on the way (the
expiry, which is `ttl_ms`, and the topic alias). A zero byte in front, which starts no property, marks QoS 2.
"""

from typing import Any, Final

from adapters.mqtt import properties
from adapters.mqtt.codec import Publish
from adapters.mqtt.codes import MAX_STRING, ProtocolError
from adapters.mqtt.properties import PropertySet, decode_properties, encode_properties
from adapters.mqtt.topics import cut, escaped, key_of, topic_of
from adapters.transport.text import bytes_text, header_text, text_bytes
from broker.model.message import MAX_TTL_MS, Message
from broker.model.properties import MQTT, Properties, properties_of
from broker.model.reply_addresses import reply_as_key
from broker.model.settings import TOPIC_EXCHANGE
from broker.model.topic_syntax import swap_separators

ID_PROPERTY: Final = b"message-id"

_QOS_2_MARK: Final = b"\0"


def to_message(publish: Publish, key: bytes, sender: str, given: PropertySet | None) -> Message:
    """`given` is the packet's properties, if it has any. The caller has taken out those that are not the message's."""
    raw, message_id, ttl_ms = b"", b"", -1
    if given is not None:
        if properties.RESPONSE_TOPIC in given.strings:
            key_of(given.strings[properties.RESPONSE_TOPIC], "the response topic")
        # As in Mosquitto, 0 is no expiry.
        ttl_ms = min(given.take(properties.MESSAGE_EXPIRY) * 1000, MAX_TTL_MS) or -1
        for name, value in given.user:
            if name == ID_PROPERTY:
                message_id = text_bytes(value.decode())
                break
        raw = given.raw or encode_properties(given)
    if publish.qos == 2:
        raw = _QOS_2_MARK + raw
    return Message(
        TOPIC_EXCHANGE, key, publish.body, MQTT, raw, message_id, publish.qos > 0, False, "", (), sender,
        publish.retain, 0, ttl_ms,
    )  # fmt: skip


def qos_of(message: Message) -> int:
    if not message.persistent:
        return 0
    return 2 if message.format == MQTT and message.properties.startswith(_QOS_2_MARK) else 1


def decode_neutral(raw: bytes) -> Properties:
    """For other protocols. A name given more than once has the list of its values."""
    given = _decode_stored(raw)
    headers: dict[str, Any] = {}
    for name, value in given.user:
        if name == ID_PROPERTY:
            continue
        text = name.decode()
        if text not in headers:
            headers[text] = value.decode()
        elif isinstance(earlier := headers[text], list):
            earlier.append(value.decode())
        else:
            headers[text] = [earlier, value.decode()]
    strings = given.strings
    view = Properties(strings.get(properties.CONTENT_TYPE, b"").decode(), "", headers)
    view.correlation_id = strings.get(properties.CORRELATION_DATA, b"")
    if properties.RESPONSE_TOPIC in strings:
        view.reply_key = swap_separators(strings[properties.RESPONSE_TOPIC])
    return view


def properties_for(message: Message) -> bytes:
    """The message's MQTT 5 properties, less its expiry."""
    if message.format == MQTT and not message.amended:
        return message.properties.removeprefix(_QOS_2_MARK)
    if not (message.properties or message.id or message.added):
        return b""
    return encode_properties(_amend(message) if message.format == MQTT else _translate(message))


def _decode_stored(raw: bytes) -> PropertySet:
    try:
        return decode_properties(raw.removeprefix(_QOS_2_MARK), properties.OF_MESSAGE)
    except ProtocolError as error:
        raise ValueError(error.text) from None


def _amend(message: Message) -> PropertySet:
    try:
        told = _decode_stored(message.properties)
    except ValueError:
        return _translate(message)
    newer = _user_properties(message.id, message.added or {})
    unchanged = [pair for pair in newer if pair[0] == ID_PROPERTY and pair in told.user]
    newer = [pair for pair in newer if pair not in unchanged]
    hidden = {name for name, _ in newer}
    told.user = [pair for pair in told.user if pair[0] not in hidden] + newer
    return told


def _translate(message: Message) -> PropertySet:
    neutral, told = properties_of(message), PropertySet()
    if neutral.content_type:
        told.strings[properties.CONTENT_TYPE] = cut(escaped(neutral.content_type))
    if reply_key := reply_as_key(neutral):
        told.strings[properties.RESPONSE_TOPIC] = topic_of(reply_key)
    if neutral.correlation_id:
        told.strings[properties.CORRELATION_DATA] = neutral.correlation_id[:MAX_STRING]
    others = {
        "content-encoding": neutral.content_encoding,
        "timestamp": neutral.timestamp,
        "type": neutral.type,
        "app-id": neutral.app_id,
        "user-id": neutral.user_id,
    }
    told.user = _user_properties(message.id, {name: value for name, value in others.items() if value not in ("", None)})
    told.user += _user_properties(b"", neutral.headers)
    return told


def _user_properties(message_id: bytes, headers: dict[str, Any]) -> list[tuple[bytes, bytes]]:
    """A value too long for one property goes on in the next."""
    texts = [(ID_PROPERTY, bytes_text(message_id))] if message_id else []
    texts += [(cut(escaped(name)), header_text(value)) for name, value in headers.items()]
    pairs: list[tuple[bytes, bytes]] = []
    for name, text in texts:
        value, at = escaped(text), 0
        while True:
            part = cut(value[at : at + MAX_STRING + 1])
            pairs.append((name, part))
            at += len(part)
            if at >= len(value):
                break
    return pairs
