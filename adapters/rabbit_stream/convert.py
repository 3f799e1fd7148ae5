"""The protocol's messages to and from the core's. They are AMQP 1.0 sections by convention, but may be any bytes."""

import re
from typing import Final

from msgspec import Struct, msgpack

from adapters.amqp10_format import convert
from adapters.amqp10_format.convert import from_message
from adapters.amqp10_format.decode import Decoder, Malformed, field
from adapters.amqp10_format.sections import split
from broker.model.message import Message
from broker.model.properties import NEUTRAL
from broker.model.sender_headers import CLIENT_HEADER, USER_HEADER, may_be_forged


class _Verbatim(Struct, omit_defaults=True):
    """What it takes to give the same bytes back. It stands among the neutral properties, whose readers pass over it."""

    verbatim_body: bool = False  # they were no sections
    verbatim_part: tuple[int, bytes] | None = None  # delivery annotations, which the core's message leaves out


_decode: Final = msgpack.Decoder(_Verbatim).decode
_BARE: Final = msgpack.encode(_Verbatim(verbatim_body=True))
_SECTION: Final = b"\0"
_PAST_DELIVERY_ANNOTATIONS: Final = tuple(b"\0S%c" % code for code in range(0x72, 0x79))
_ENCODED_STAMPS: Final = tuple(b"%c%s" % (len(name), name.encode()) for name in (USER_HEADER, CLIENT_HEADER))
# A section is named by a short number, a long one or a symbol.
_ANY_SECTION: Final = re.compile(rb"\0(?:(?:S|\x80\0{7})[\x70-\x78]|(?:\xa3|\xb3\0{3}).amqp:)", re.DOTALL)
_PROPERTIES: Final = re.compile(rb"\0(?:S|\x80\0{7})\x73|amqp:properties:list")
_USER_ID: Final = 1
_REPLY_TO: Final = 4


def to_message(key: bytes, data: bytes, user: str) -> Message:
    """Raises Refused if it names another user as its sender."""
    try:
        message = convert.to_message(data, "", key, user) if data.startswith(_SECTION) else None
    except Malformed:
        message = None
    if message is None:
        return Message("", key, data, NEUTRAL, _BARE, persistent=True)
    message.persistent = True
    if not data.startswith(_PAST_DELIVERY_ANNOTATIONS) and (missing := len(data) - len(from_message(message))):
        at = len(split(data)[0].header)
        part = {"verbatim_part": (at, data[at : at + missing])}
        message.properties = msgpack.encode(msgpack.decode(message.properties) | part)
    return message


def to_bytes(message: Message) -> bytes:
    data = _verbatim(message) if message.format == NEUTRAL and message.properties.find(b"verbatim_") >= 0 else None
    return from_message(message) if data is None or _may_show_a_stamp(data) else data


def _verbatim(message: Message) -> bytes | None:
    try:
        kept = _decode(message.properties)
    except (ValueError, RecursionError):
        return None
    if kept.verbatim_body:
        return None if _may_show_a_sender(message.body) else message.body
    if kept.verbatim_part is None or message.amended:
        return None
    data, (at, part) = from_message(message), kept.verbatim_part
    whole = data[:at] + part + data[at:]
    try:  # another site may have written the part, and it must change nothing that was checked
        return whole if split(whole)[::2] == split(data)[::2] else None
    except Malformed:
        return None


# A lenient client reads what it can out of broken sections, in which the site has checked nothing.


def _may_show_a_stamp(data: bytes) -> bool:
    """rstream does not even look at how a section starts."""
    if not may_be_forged(data):
        return False
    return data.startswith(_SECTION) or any(name in data.lower() for name in _ENCODED_STAMPS)


def _may_show_a_sender(data: bytes) -> bool:
    """A user id or a reply address."""
    found = _PROPERTIES.search(data) if _ANY_SECTION.match(data) else None
    if found is None:
        return False
    try:
        fields = Decoder(data, found.end()).value()
        if not isinstance(fields, list) or field(fields, _USER_ID, bytes) or field(fields, _REPLY_TO, str):
            return True
    except Malformed:
        return True
    return _PROPERTIES.search(data, found.end()) is not None
