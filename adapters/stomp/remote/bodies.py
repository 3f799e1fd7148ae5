"""Which messages came whole. No I/O.

ActiveMQ can put only text and bytes into a STOMP frame. For a JMS Map, Object or Stream message, or an AMQP map or
list, Classic sends no body, and Artemis none or a few meaningless characters. Classic's `transformation` is no way out:
it has the broker deserialise objects, leaves Stream messages empty, and ends the connection where XStream is missing.
"""

import re
from itertools import islice
from typing import Final

from adapters.stomp.codec import Frame

# The ids that Classic gives to what a STOMP client sends have the session -1.
_is_from_stomp: Final = re.compile(r".*:-1:[0-9]+:[0-9]+").fullmatch
_AMQP_COLLECTIONS: Final = ("3", "7", "8")  # Artemis's numbers for a sequence, a map and a list
_JAVA_OBJECT: Final = "application/x-java-serialized-object"
_FROM_JMS: Final = "__AMQ_CID"
_NO_BODY, _TEXT, _BYTES = 0, 3, 4  # Artemis's types of message


def is_whole_at_classic(frame: Frame) -> bool:
    """A JMS client's empty text looks just like a Map message, so it does not count as whole."""
    headers = frame.headers
    if frame.body or headers.get("content-length") == "0":
        return True
    return "transformation" not in headers and bool(_is_from_stomp(headers.get("message-id", "")))


def is_whole_at_artemis(frame: Frame) -> bool | None:
    """None if only the message's type can tell."""
    headers, body = frame.headers, frame.body
    # For bytes, the length comes before the message's own headers. For what Artemis read as text, it comes last.
    if "content-length" in (islice(headers, 2) if body else headers):
        return True
    if (encoding := headers.get("JMS_AMQP_ORIGINAL_ENCODING")) is not None:
        return encoding not in _AMQP_COLLECTIONS and headers.get("JMS_AMQP_ContentType") != _JAVA_OBJECT
    if not body:
        return True if "mqtt.qos.level" in headers else None
    # A map read as text begins with a NUL, and a stream with a control character or one outside ASCII.
    is_odd = body[0] == 0 or (_FROM_JMS in headers and not 0x20 <= body[0] < 0x7F)
    return None if is_odd else True


def is_whole_by_type(frame: Frame, type: int | None) -> bool:
    """For a message that its frame left in doubt. `type` is None if Artemis did not tell."""
    if type is None:
        return frame.body[:1] not in (b"", b"\0")
    return type in (_TEXT, _BYTES) or (type == _NO_BODY and _FROM_JMS in frame.headers and not frame.body)
