"""Reply codes, and the error that carries one."""

from enum import IntEnum
from typing import Final

from broker.model.errors import Inequivalent, Reason, Refused
from broker.model.x_arguments import inequivalent


class Code(IntEnum):
    NO_ROUTE = 312
    CONNECTION_FORCED = 320
    ACCESS_REFUSED = 403
    NOT_FOUND = 404
    RESOURCE_LOCKED = 405
    PRECONDITION_FAILED = 406
    FRAME_ERROR = 501
    SYNTAX_ERROR = 502
    COMMAND_INVALID = 503
    CHANNEL_ERROR = 504
    UNEXPECTED_FRAME = 505
    RESOURCE_ERROR = 506
    NOT_ALLOWED = 530
    NOT_IMPLEMENTED = 540
    INTERNAL_ERROR = 541


_CODES: Final = {
    Reason.LOGIN: Code.ACCESS_REFUSED,
    Reason.DENIED: Code.ACCESS_REFUSED,
    Reason.REPLY_ADDRESS: Code.ACCESS_REFUSED,
    Reason.NO_VHOST: Code.NOT_ALLOWED,
    Reason.NOT_FOUND: Code.NOT_FOUND,
    Reason.LOCKED: Code.RESOURCE_LOCKED,
}


class AmqpError(Exception):
    def __init__(self, code: Code, text: str) -> None:
        super().__init__(f"{code.name} - {text}")
        self.code = code
        self.text = text
        self.ends_connection = code >= Code.FRAME_ERROR or code is Code.CONNECTION_FORCED


def malformed(text: str) -> AmqpError:
    return AmqpError(Code.FRAME_ERROR, text)


def precondition_failed(text: str) -> AmqpError:
    return AmqpError(Code.PRECONDITION_FAILED, text)


def not_for_streams(what: str, stream: str) -> AmqpError:
    return AmqpError(Code.NOT_IMPLEMENTED, f"{what} not supported by stream queues: {stream}")


def as_amqp_error(error: AmqpError | Refused) -> AmqpError:
    if isinstance(error, AmqpError):
        return error
    if isinstance(error, Inequivalent):
        error = inequivalent(error)
    return AmqpError(_CODES.get(error.reason, Code.PRECONDITION_FAILED), error.text)
