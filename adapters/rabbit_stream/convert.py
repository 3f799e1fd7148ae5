"""The protocol's messages to and from the core's. They are AMQP 1.0 sections by convention, but may be any bytes."""

import re
from typing import Final

from msgspec import msgpack

from adapters.amqp10_format import convert
from adapters.amqp10_format.decode import Decoder, Malformed, field
from adapters.amqp10_format.sections import around, split
from broker.model.message import Message
from broker.model.properties import NEUTRAL
from broker.model.sender_headers import CLIENT_HEADER, USER_HEADER, may_be_forged

# The properties of a message that was no sections. Readers of the neutral format pass over the field.
_BARE: Final = msgpack.encode({"verbatim_body": True})
_SECTION: Final = b"\0"
_ENCODED_STAMPS: Final = tuple(b"%c%s" % (len(name), name.encode()) for name in (USER_HEADER, CLIENT_HEADER))
# A section is named by a short number, a long one or a symbol.
_ANY_SECTION: Final = re.compile(rb"\0(?:(?:S|\x80\0{7})[\x70-\x78]|(?:\xa3|\xb3\0{3}).amqp:)", re.DOTALL)
_PROPERTIES: Final = re.compile(rb"\0(?:S|\x80\0{7})\x73|amqp:properties:list")
_USER_ID: Final = 1
_REPLY_TO: Final = 4


def to_message(key: bytes, data: bytes, user: str) -> Message:
    """Raises Refused if it names another user as its sender."""
    if data.startswith(_SECTION):
        try:
            message = convert.to_message(data, "", key, user)
        except Malformed:
            pass
        else:
            message.persistent = True
            return message
    return Message("", key, data, NEUTRAL, _BARE, persistent=True)


def to_bytes(message: Message) -> bytes:
    body = message.body
    is_bare = message.format == NEUTRAL and message.properties == _BARE
    if is_bare and not _may_show_a_sender(body) and not _may_show_a_stamp(body):
        return body
    sections = convert.sections_of(message)
    data = around(sections, body)
    if not sections.delivery or message.amended:
        return data
    whole = sections.header + sections.delivery + data[len(sections.header) :]
    try:  # another site may have written the delivery annotations, and they must change nothing that was checked
        return whole if split(whole)[::2] == (sections, body) and not _may_show_a_stamp(whole) else data
    except Malformed:
        return data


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
