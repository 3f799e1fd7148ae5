"""Publishing and getting messages, under the user's own rights in the vhost."""

import base64
from contextlib import closing, suppress
from typing import Annotated, Any, Final, Literal

from fastapi import Response
from msgspec import Meta, Struct

from adapters.amqp import content
from adapters.amqp.convert import from_message, to_message
from adapters.amqp.errors import AmqpError
from adapters.amqp.tables import MAX_SHORT, decode_table, encode_table
from adapters.http.api.publish import wait_for_turn
from adapters.http.errors import invalid, json_response, shown
from adapters.http.server.limits import blocked
from adapters.transport.text import bytes_text, plain_value
from broker.api import ConsumeOptions, Entry, Outcome, PublishResult, Session, Subscription
from broker.model.errors import Reason, Refused
from broker.model.memory_cost import memory_cost
from broker.model.message import Message
from gateway.admin.auth import AdminAuth
from gateway.admin.rabbitmq_api.calls import MAX_BODY, Call, Endpoints, Json
from gateway.admin.rabbitmq_api.changes import FieldTable, table_in
from gateway.admin.rabbitmq_api.topology import exchange_name

MAX_MESSAGES: Final = 1000
_MOST_COST: Final = 16 << 20  # of one answer; the message that passes it is the last
_ROOM_FOR_PROPERTIES: Final = 1 << 30

endpoints: Final = Endpoints()
_TEXTS: Final = {
    "content_type": content.CONTENT_TYPE,
    "content_encoding": content.CONTENT_ENCODING,
    "correlation_id": content.CORRELATION_ID,
    "reply_to": content.REPLY_TO,
    "expiration": content.EXPIRATION,
    "message_id": content.MESSAGE_ID,
    "type": content.TYPE,
    "user_id": content.USER_ID,
    "app_id": content.APP_ID,
    "cluster_id": content.CLUSTER_ID,
}
# Each with its size in bytes.
_NUMBERS: Final = {
    "delivery_mode": (content.DELIVERY_MODE, 1),
    "priority": (content.PRIORITY, 1),
    "timestamp": (content.TIMESTAMP, 8),
}
_SETTLEMENTS: Final = {
    "ack_requeue_true": Outcome.RELEASED,
    "reject_requeue_true": Outcome.RELEASED,
    "ack_requeue_false": Outcome.ACCEPTED,
    "reject_requeue_false": Outcome.REJECTED,
}


class _Publish(Struct):
    routing_key: str
    payload: str
    payload_encoding: Literal["string", "base64"] = "string"
    properties: FieldTable = None


class _Get(Struct):
    ackmode: str
    count: Annotated[int, Meta(ge=0)] = 1
    encoding: Literal["auto", "base64"] = "auto"
    truncate: Annotated[int, Meta(ge=0)] | None = None


@endpoints.on(
    "POST exchanges/{vhost}/{name}/publish", body_limit=lambda site: site.broker.limits.message_size * 3 // 2 + MAX_BODY
)
async def publish(call: Call) -> Response:
    message = _message(exchange_name(call.path["name"]), call.read(_Publish), call.who.user)
    with closing(call.site.broker.connect(call.who, call.path["vhost"])) as session:
        obstacle = await wait_for_turn(session, message)
        call.site.request_limits.check_unblocked()
        if obstacle:
            raise blocked(obstacle)
        outcome, cause = session.publish(message), session.why_refused("a queue on its way is full")
    await call.site.request_limits.stored()
    if outcome is PublishResult.REFUSED:
        raise invalid(f"Unable to publish message: {cause}")
    return json_response({"routed": outcome is not PublishResult.UNROUTABLE})


@endpoints.on("POST queues/{vhost}/{name}/get", needs=AdminAuth.monitor_scope)
async def get(call: Call) -> Response:
    form = call.read(_Get)
    if form.ackmode not in _SETTLEMENTS:
        raise invalid(f"`ackmode` must be one of {', '.join(_SETTLEMENTS)}, not {shown(form.ackmode)}")
    how = _SETTLEMENTS[form.ackmode]
    if how is not Outcome.RELEASED and not call.who.may_administer:
        raise Refused(Reason.DENIED, f"the user {call.who.user!r} needs the role `admin` to take messages away")
    held: list[Subscription] = []
    with closing(call.site.broker.connect(call.who, call.path["vhost"])) as session:
        try:
            response = json_response(await _take(session, call.path["name"], form, held))
        except BaseException:
            how = Outcome.RELEASED
            raise
        finally:
            for subscription in held:
                subscription.settle(list(subscription.held), how)
    if how is not Outcome.RELEASED:
        await call.site.request_limits.stored()
    return response


async def _take(session: Session, queue: str, form: _Get, held: list[Subscription]) -> list[Json]:
    found: list[Json] = []
    most, cost = min(form.count, MAX_MESSAGES), 0
    while len(found) < most and cost < _MOST_COST:
        subscription, entries, left = await session.get(queue, ConsumeOptions(), most - len(found))
        held.append(subscription)
        found += [_shown(entry, left + len(entries) - number, form) for number, entry in enumerate(entries, 1)]
        cost += sum(memory_cost(entry.message) for entry in entries)
        if not left or not entries:
            break
    return found


def _message(exchange: str, form: _Publish, user: str) -> Message:
    key, fields = form.routing_key.encode(), _fields(table_in(form.properties, "`properties`"))
    if len(key) > MAX_SHORT:
        raise invalid(f"`routing_key` is longer than {MAX_SHORT} bytes")
    if fields.get(content.USER_ID, user.encode()) != user.encode():
        raise invalid(f"the property `user_id` must be the name of the user, {shown(user)}")
    try:
        is_text = form.payload_encoding == "string"
        body = form.payload.encode() if is_text else base64.b64decode("".join(form.payload.split()), validate=True)
    except ValueError:
        raise invalid("`payload` is not base64") from None
    try:
        return to_message(exchange, key, content.join_properties(fields), fields, body)
    except AmqpError as error:
        raise invalid(error.text) from None


def _fields(properties: Json) -> content.Fields:
    fields: content.Fields = {}
    for name, value in properties.items():
        if value is None:
            continue
        if name == "headers":
            fields[content.HEADERS] = encode_table(table_in(value, "`headers`"))
        elif name in _NUMBERS:
            flag, size = _NUMBERS[name]
            if not str(value).isascii() or not str(value).isdigit() or len(str(value)) > 20 or int(value) >> 8 * size:
                raise invalid(f"the property `{name}` must be a whole number below {1 << 8 * size}")
            fields[flag] = int(value).to_bytes(size)
        elif name not in _TEXTS:
            raise invalid(f"there is no property {shown(name)}; your own belong in `headers`")
        elif isinstance(value, dict | list) or len(text := str(value).encode()) > MAX_SHORT:
            raise invalid(f"the property `{name}` must be text of at most {MAX_SHORT} bytes")
        else:
            fields[_TEXTS[name]] = text
    return fields


def _shown(entry: Entry, left: int, form: _Get) -> Json:
    message = entry.message
    fields = content.split_properties(from_message(message, _ROOM_FOR_PROPERTIES)[1])
    properties: dict[str, Any] = {name: bytes_text(fields[flag]) for name, flag in _TEXTS.items() if flag in fields}
    properties |= {name: int.from_bytes(fields[flag]) for name, (flag, _) in _NUMBERS.items() if flag in fields}
    if content.HEADERS in fields:
        properties["headers"] = plain_value(decode_table(fields[content.HEADERS]))
    payload, encoding = _payload(message.body[: form.truncate], form.encoding == "auto")
    return {
        "payload_bytes": len(message.body),
        "redelivered": entry.redelivered,
        "exchange": message.exchange,
        "routing_key": bytes_text(message.key),
        "message_count": left,
        "properties": properties,
        "payload": payload,
        "payload_encoding": encoding,
    }


def _payload(body: bytes, prefers_text: bool) -> tuple[str, str]:
    if prefers_text:
        with suppress(UnicodeDecodeError):
            return body.decode(), "string"
    return base64.b64encode(body).decode(), "base64"
