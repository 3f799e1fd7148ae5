"""How JetStream writes requests, errors, names, subjects and times."""

import re
from collections.abc import Container, Mapping
from datetime import UTC, datetime, timedelta
from enum import Enum
from typing import Annotated, Any, Final, TypeVar
from urllib.parse import unquote

import msgspec
from msgspec import Meta, Struct

from adapters.nats.subjects import to_pattern
from broker.model.errors import Reason, Refused

Request = TypeVar("Request", bound=Struct)
Answer = dict[str, Any]
Count = Annotated[int, Meta(ge=0, le=(1 << 62))]
Limit = Annotated[int, Meta(ge=-1, le=(1 << 62))]  # -1 and 0 are both none
Nanoseconds = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Description = Annotated[str, Meta(max_length=4096)]

MAX_REQUEST_BYTES: Final = 64 << 10
NAMES_PER_PAGE: Final = 1024
INFOS_PER_PAGE: Final = 256
MILLISECOND: Final = 1_000_000
SECOND: Final = 1000 * MILLISECOND

_MAX_NAME_BYTES: Final = 255
_MAX_SUBJECT_BYTES: Final = 1024
_MAX_SUBJECT_TOKENS: Final = 200
_EPOCH: Final = datetime.fromtimestamp(0, UTC)
_UNFIT_IN_NAME: Final = re.compile(r"[\x00-\x20\x7f.*>/\\]")
_find_blank: Final = re.compile(r"[\x00-\x20\x7f]").search


class Code(Enum):
    """An HTTP-like status, and JetStream's own number. Clients compare these and some wordings with nats-server's."""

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


class PullRequest(Struct):
    batch: Count = 1
    max_bytes: Count = 0
    expires: Nanoseconds = 0
    idle_heartbeat: Nanoseconds = 0
    no_wait: bool = False


class Nak(Struct):
    delay: Nanoseconds = 0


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


def read_object(body: bytes) -> dict[str, Any]:
    if len(body) > MAX_REQUEST_BYTES:
        raise ApiError(Code.BAD_REQUEST, f"the request is larger than {MAX_REQUEST_BYTES} bytes")
    try:
        return msgspec.json.decode(body.strip() or b"{}", type=dict[str, Any] | None) or {}
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ApiError(Code.INVALID_JSON, f"invalid JSON: {error}") from None


def read_fields(given: dict[str, Any], kind: type[Request], code: Code, off: Mapping[str, object] = {}) -> Request:
    """Clients send settings that they leave unset as null, zero or the value in `off`. Any other is refused."""
    for name, value in given.items():
        if name not in kind.__struct_fields__ and _is_set(value) and value != off.get(name):
            raise unsupported(code, f"the setting {name[:100]!r}")
    try:
        return msgspec.convert({name: value for name, value in given.items() if value not in (None, "")}, kind)
    except msgspec.ValidationError as error:
        raise ApiError(Code.INVALID_JSON, f"invalid JSON: {error}") from None


def check_supported(config: Struct, built: Mapping[str, Container[str]], replicas: int, code: Code) -> None:
    """`built` has the values that each of some settings may have here."""
    for setting, values in built.items():
        if getattr(config, setting) not in values:
            raise unsupported(code, f"{setting} {getattr(config, setting)[:100]!r}")
    if replicas not in (0, 1):
        raise unsupported(Code.REPLICAS, f"num_replicas {replicas}")


def read_request(body: bytes, kind: type[Request]) -> Request:
    return read_fields(read_object(body), kind, Code.BAD_REQUEST)


def page(items: list[Any], offset: int, limit: int) -> tuple[Answer, list[Any]]:
    return {"total": len(items), "offset": min(offset, len(items)), "limit": limit}, items[offset : offset + limit]


def check_name(name: str, what: str, code: Code) -> None:
    if not name or _UNFIT_IN_NAME.search(name) or len(name.encode()) > _MAX_NAME_BYTES:
        rule = f"1 to {_MAX_NAME_BYTES} bytes, without blanks, '.', '*', '>', '/' and '\\'"
        raise ApiError(code, f"a {what}'s name must have {rule}")


def shown_name(stream: str) -> str:
    """A stream that was declared elsewhere may have a name that cannot be a token of a subject."""
    text = stream.encode(errors="replace").decode()
    return _UNFIT_IN_NAME.sub(lambda found: f"%{ord(found[0]):02X}", text)


def unescaped_name(shown: str) -> str:
    name = unquote(shown)
    return name if shown_name(name) == shown else shown


def pattern_of(subject: str, code: Code) -> bytes:
    encoded = subject.encode()
    is_fit = len(encoded) <= _MAX_SUBJECT_BYTES and subject.count(".") < _MAX_SUBJECT_TOKENS
    pattern = to_pattern(encoded) if is_fit and not _find_blank(subject) else None
    if pattern is None:
        raise ApiError(code, f"invalid subject {subject[:100]!r}")
    return pattern


def milliseconds(nanoseconds: int) -> int:
    return -(-nanoseconds // MILLISECOND)


def time_text(microseconds: int) -> str:
    if not microseconds:
        return "0001-01-01T00:00:00Z"
    return (_EPOCH + timedelta(microseconds=microseconds)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def time_of(text: str) -> int:
    """In microseconds since 1970."""
    try:
        return max((datetime.fromisoformat(text) - _EPOCH) // timedelta(microseconds=1), 0)
    except (ValueError, TypeError, OverflowError):
        raise ApiError(Code.INVALID_JSON, f"invalid JSON: {text[:100]!r} is no RFC 3339 time with a zone") from None


def _is_set(value: object) -> bool:
    return any(value.values()) if isinstance(value, dict) else bool(value)
