"""What the source or the target of a link asks for."""

from typing import Any, Final

from adapters.amqp10 import frames
from adapters.amqp10.frames import AmqpError
from adapters.amqp10_format.addresses import parse_address
from adapters.amqp10_format.decode import Described, Symbol, Timestamp, field
from broker.api import Outcome, Session
from broker.model.message import Message
from broker.model.reply_addresses import DIRECT_REPLY, TOPIC_AS_QUEUE
from broker.model.settings import QueueSettings
from broker.model.stream_settings import Start, StartAt, at_offset, relative_start

_OFFSET_FILTER: Final = Symbol("rabbitmq:stream-offset-spec")
_NOT_QUEUES: Final = (TOPIC_AS_QUEUE, DIRECT_REPLY.encode())
_OUTCOMES: Final = {
    0: None,
    frames.RECEIVED: None,
    frames.ACCEPTED: Outcome.ACCEPTED,
    frames.REJECTED: Outcome.REJECTED,
    frames.RELEASED: Outcome.RELEASED,
}


def place_of(address: str, what: str) -> tuple[str, bytes]:
    if address == "/management":
        raise AmqpError("not-implemented", "there is no management node; declare in the route file or over HTTP")
    place = parse_address(address)
    if place is None:
        raise AmqpError("invalid-field", f"{what} must be /queues/NAME or /exchanges/NAME/KEY, not {address[:100]!r}")
    return place


def check_target(session: Session, exchange: str, key: bytes) -> None:
    session.check_publish(Message(exchange, key, b""))
    if exchange or key.startswith(_NOT_QUEUES) or session.leads_to_another_site(key):
        return
    if not session.has_queue(key.decode()):
        raise AmqpError("not-found", f"no {session.describe('queue', key.decode())}")


def make_own_queue(session: Session) -> str:
    return session.declare_queue("", QueueSettings(durable=False, exclusive=True)).name


def start_in(filters: dict[Any, Any]) -> Start | None:
    """Any other filter is refused: left out silently, it would deliver what the client did not ask for."""
    start = None
    for name, value in filters.items():
        kind = value.descriptor if isinstance(value, Described) else name
        if _OFFSET_FILTER not in (kind, name):
            raise AmqpError("not-implemented", "the only filter is rabbitmq:stream-offset-spec")
        start = _start(value.value if isinstance(value, Described) else value)
    return start


def outcome_of(state: Any) -> Outcome | None:
    """None for a state that is not an outcome."""
    code, fields = frames.unpack(state)
    if code == frames.MODIFIED:
        if field(fields, 1, bool):  # undeliverable here
            return Outcome.REJECTED
        return Outcome.MODIFIED if field(fields, 0, bool) else Outcome.RELEASED
    if code not in _OUTCOMES:
        raise AmqpError("not-implemented", "transactions and other delivery states are not supported")
    return _OUTCOMES[code]


def _start(value: Any) -> Start:
    if isinstance(value, Symbol):
        value = value.name
    if isinstance(value, Timestamp):
        return Start(StartAt.TIME, value.ms * 1000)
    if type(value) is int:
        return at_offset(value)
    if isinstance(value, str) and (start := relative_start(value)) is not None:
        return start
    forms = "first, last, next, a number, a timestamp or an interval such as '10m'"
    raise AmqpError("invalid-field", f"rabbitmq:stream-offset-spec must be {forms}")
