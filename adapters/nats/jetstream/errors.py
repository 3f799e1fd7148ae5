"""JetStream's errors. Clients compare the numbers and some of the wordings, so those are nats-server's."""

from enum import Enum
from typing import Final

from broker.model.errors import Reason, Refused


class Code(Enum):
    """An HTTP-like status, and JetStream's own number."""

    BAD_REQUEST = 400, 10003
    DENIED = 403, 10003
    CONSUMER_CREATE = 500, 10012
    CONSUMER_NAME_IN_USE = 400, 10013
    CONSUMER_NOT_FOUND = 404, 10014
    CONSUMER_NAME_MISMATCH = 400, 10017
    INVALID_JSON = 400, 10025
    TOO_MANY_CONSUMERS = 400, 10026
    NO_MESSAGE = 404, 10037
    SEQUENCE_NOT_FOUND = 400, 10043
    STREAM_CONFIG = 500, 10052
    MESSAGE_TOO_LARGE = 400, 10054
    STREAM_NAME_MISMATCH = 400, 10056
    MESSAGE_DELETE = 500, 10057
    STREAM_NAME_IN_USE = 400, 10058
    STREAM_NOT_FOUND = 404, 10059
    WRONG_STREAM = 400, 10060
    SUBJECTS_OVERLAP = 400, 10065
    WRONG_LAST_ID = 400, 10070
    WRONG_LAST_SEQUENCE = 400, 10071
    REPLICAS = 500, 10074
    NOT_STORED = 503, 10077
    CONSUMER_CONFIG_MISSING = 400, 10078
    DELIVER_WILDCARDS = 400, 10079
    PUSH_MAX_WAITING = 400, 10080
    DELIVER_CYCLE = 400, 10081
    PENDING_NEEDS_ACKS = 400, 10082
    SMALL_HEARTBEAT = 400, 10083
    PULL_RATE = 400, 10086
    PULL_HEARTBEAT = 400, 10088
    PULL_FLOW_CONTROL = 400, 10089
    DELIVER_POLICY = 400, 10094
    CONSUMER_NAME = 400, 10103
    FLOW_CONTROL_NEEDS_HEARTBEAT = 400, 10108
    PURGE = 500, 10110
    ROLLUP = 500, 10111
    BACKOFF = 400, 10116
    TOO_MANY_PENDING = 400, 10121
    CONSUMER_EXISTS = 400, 10148
    CONSUMER_DOES_NOT_EXIST = 400, 10149


_DENIALS: Final = (Reason.DENIED, Reason.LOGIN, Reason.REPLY_ADDRESS)


class ApiError(Exception):
    """A refusal, as JetStream answers it."""

    def __init__(self, code: Code, description: str) -> None:
        super().__init__(description)
        self.code = code
        self.description = description

    @classmethod
    def of(cls, refusal: Refused) -> "ApiError":
        if refusal.reason is Reason.NOT_FOUND:
            return cls(Code.STREAM_NOT_FOUND, "stream not found")
        return cls(Code.DENIED if refusal.reason in _DENIALS else Code.BAD_REQUEST, refusal.text)

    def shown(self) -> dict[str, object]:
        status, number = self.code.value
        return {"code": status, "err_code": number, "description": self.description}


def unsupported(code: Code, what: str) -> ApiError:
    return ApiError(code, f"{what} is not supported by crossdock")
