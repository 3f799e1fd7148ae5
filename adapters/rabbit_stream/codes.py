"""The protocol's commands and response codes."""

from enum import IntEnum
from typing import Final

from broker.model.errors import Reason, Refused

RESPONSE: Final = 0x8000  # set in the key of an answer


class Key(IntEnum):
    DECLARE_PUBLISHER = 1
    PUBLISH = 2
    PUBLISH_CONFIRM = 3
    PUBLISH_ERROR = 4
    QUERY_SEQUENCE = 5
    DELETE_PUBLISHER = 6
    SUBSCRIBE = 7
    DELIVER = 8
    CREDIT = 9
    STORE_OFFSET = 10
    QUERY_OFFSET = 11
    UNSUBSCRIBE = 12
    CREATE = 13
    DELETE = 14
    METADATA = 15
    METADATA_UPDATE = 16
    PEER_PROPERTIES = 17
    SASL_HANDSHAKE = 18
    SASL_AUTHENTICATE = 19
    TUNE = 20
    OPEN = 21
    CLOSE = 22
    HEARTBEAT = 23
    ROUTE = 24
    PARTITIONS = 25
    COMMAND_VERSIONS = 27
    STREAM_STATS = 28
    CREATE_SUPER_STREAM = 29
    DELETE_SUPER_STREAM = 30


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
