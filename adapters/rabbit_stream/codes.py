"""The protocol's commands and response codes."""

from enum import IntEnum
from typing import Final

from broker.model.errors import Reason, Refused

RESPONSE: Final = 0x8000  # set in the key of an answer


class Key(IntEnum):
    """A command: its number and, if clients send it, the layout of its fields.

    In a layout, B, H, I, Q and q are numbers, as in `struct`. s is a string, b bytes, l a list of strings, m a map of
    strings, v a list of command versions, o an offset specification, and e the entries of a publish.
    """

    layout: str

    def __new__(cls, number: int, layout: str = "") -> "Key":
        key = int.__new__(cls, number)
        key._value_, key.layout = number, layout
        return key

    DECLARE_PUBLISHER = 1, "IBss"
    PUBLISH = 2, "Be"
    PUBLISH_CONFIRM = 3
    PUBLISH_ERROR = 4
    QUERY_SEQUENCE = 5, "Iss"
    DELETE_PUBLISHER = 6, "IB"
    SUBSCRIBE = 7, "IBsoHm"
    DELIVER = 8
    CREDIT = 9, "BH"
    STORE_OFFSET = 10, "ssQ"
    QUERY_OFFSET = 11, "Iss"
    UNSUBSCRIBE = 12, "IB"
    CREATE = 13, "Ism"
    DELETE = 14, "Is"
    METADATA = 15, "Il"
    METADATA_UPDATE = 16
    PEER_PROPERTIES = 17, "Im"
    SASL_HANDSHAKE = 18, "I"
    SASL_AUTHENTICATE = 19, "Isb"
    TUNE = 20, "II"
    OPEN = 21, "Is"
    CLOSE = 22, "IHs"
    HEARTBEAT = 23
    ROUTE = 24, "Iss"
    PARTITIONS = 25, "Is"
    COMMAND_VERSIONS = 27, "Iv"
    STREAM_STATS = 28, "Is"
    CREATE_SUPER_STREAM = 29, "Isllm"
    DELETE_SUPER_STREAM = 30, "Is"


class Code(IntEnum):
    OK = 1
    NO_STREAM = 2
    SUBSCRIPTION_EXISTS = 3
    NO_SUBSCRIPTION = 4
    STREAM_EXISTS = 5
    STREAM_NOT_AVAILABLE = 6
    UNKNOWN_MECHANISM = 7
    AUTHENTICATION_FAILURE = 8
    SASL_ERROR = 9
    VHOST_ACCESS_FAILURE = 12
    UNKNOWN_FRAME = 13
    FRAME_TOO_LARGE = 14
    INTERNAL_ERROR = 15
    ACCESS_REFUSED = 16
    PRECONDITION_FAILED = 17
    NO_PUBLISHER = 18
    NO_OFFSET = 19
    CANNOT_CHANGE_MECHANISM = 20
    CANNOT_CHANGE_USER = 21


class OffsetType(IntEnum):
    FIRST = 1
    LAST = 2
    NEXT = 3
    OFFSET = 4
    TIMESTAMP = 5


class StreamError(Exception):
    """Ends the connection."""

    def __init__(self, code: Code, text: str) -> None:
        super().__init__(text)
        self.code = code


_CODES: Final = {
    Reason.LOGIN: Code.ACCESS_REFUSED,
    Reason.DENIED: Code.ACCESS_REFUSED,
    Reason.REPLY_ADDRESS: Code.ACCESS_REFUSED,
    Reason.NOT_FOUND: Code.NO_STREAM,
    Reason.TOO_LARGE: Code.FRAME_TOO_LARGE,
}


def code_of(refusal: Refused) -> Code:
    return _CODES.get(refusal.reason, Code.PRECONDITION_FAILED)
