"""What brokers mean by the headers and destinations that STOMP leaves open."""

import re
import time
from typing import Final

from adapters.stomp.codec import Frame, StompError, is_number
from adapters.stomp.convert import ID, message_headers, to_message
from adapters.stomp.destinations import Kind, parse_destination
from broker.definitions import TOPIC_EXCHANGE
from broker.message import MAX_KEY, MAX_TTL_MS, Message

_DISPLACED: Final = "x-original-"
_OF_ONE_DELIVERY: Final = ("destination", "subscription", "ack", "redelivered", "receipt", "x-delivery-count")
_LIMITS: Final = (("priority", 255), ("expiration", MAX_TTL_MS))
_AMQP_SHORT: Final = (ID, "correlation-id", "content-type", "content-encoding", "reply-to", "type", "app-id")
_SHORT_BYTES: Final = 255
_LAST_SECOND: Final = 10**11  # a larger timestamp counts milliseconds already

# On a SEND these declare the queue, send further copies, change the body, or end the connection.
_steers_rabbitmq: Final = re.compile(
    "durable|auto-delete|exclusive|CC|BCC|user-id|x-(?:queue-(?:name|type)|dead-letter-(?:exchange|routing-key)"
    "|expires|message-ttl|max-(?:age|length|length-bytes|priority)|stream-.*-bytes|single-active-consumer|overflow)"
).fullmatch
_steers_activemq: Final = re.compile("expires|transformation|amq-msg-type|AMQ_SCHEDULE.*|scheduledJobId").fullmatch


def exchange_of(destination: str) -> str | None:
    """None for a queue, whose messages are moved rather than copied."""
    if destination.startswith(Kind.EXCHANGE.value):
        return destination.removeprefix(Kind.EXCHANGE.value).partition("/")[0]
    return TOPIC_EXCHANGE if destination.startswith(Kind.TOPIC.value) else None


def key_of(destination: str) -> bytes:
    try:
        return parse_destination(destination).key[:MAX_KEY]
    except StompError:  # a name that RabbitMQ would not allow
        return destination.split("/", 2)[-1].encode()[:MAX_KEY]


def subscription_headers(destination: str, name: str, window: int) -> dict[str, str]:
    """Each broker ignores the others'. A topic's subscription is durable, so that an outage loses nothing."""
    headers = {"prefetch-count": str(min(window, 65_535)), "activemq.prefetchSize": str(min(window, 32_766))}
    if exchange_of(destination) is not None:
        headers |= {"durable": "true", "auto-delete": "false", "x-queue-name": name}
        headers |= {"activemq.subscriptionName": name, "durable-subscription-name": name}
    return headers


class Dialect:
    def __init__(self, server: str) -> None:
        self.is_rabbitmq = server.startswith("RabbitMQ")
        self._is_activemq = server.startswith("ActiveMQ")
        self._has_lasting_ids = server.startswith("ActiveMQ/")  # the others number deliveries, or reuse numbers
        self._steers = _steers_activemq if self._is_activemq else _steers_rabbitmq

    def to_message(self, frame: Frame) -> Message:
        """Never fails, whatever the headers hold."""
        headers = frame.headers
        destination = headers.get("destination", "")
        for name in _OF_ONE_DELIVERY:
            headers.pop(name, None)
        broker_id = headers.pop("message-id", "")
        if self._has_lasting_ids and not headers.get(ID):
            headers[ID] = broker_id
        if self._is_activemq:
            _from_jms(headers)
        for name, most in _LIMITS:
            if name in headers and not (is_number(headers[name]) and int(headers[name]) <= most):
                headers[_DISPLACED + name] = headers.pop(name)
        return to_message(exchange_of(destination) or "", key_of(destination), headers, frame.body)

    def headers_of(self, message: Message) -> dict[str, str]:
        """A publisher's header must not steer the broker with the link's rights. One that a link added may."""
        headers, added = message_headers(message), message.added or ()
        for name in list(filter(self._steers, headers)):
            if name not in added:
                headers[_DISPLACED + name] = headers.pop(name)
        for name in ("timestamp", "priority", "expiration"):
            if name in headers and not is_number(headers[name]):
                headers[_DISPLACED + name] = headers.pop(name)
        if self._is_activemq:
            _to_jms(headers)
        return headers

    def fault_in(self, address: str, headers: dict[str, str]) -> str:
        """RabbitMQ does not check that what it is sent fits the AMQP message that it makes of it."""
        if self.is_rabbitmq:
            texts = [*headers, *(headers[name] for name in _AMQP_SHORT if name in headers)]
            if any(len(text.encode(errors="replace")) > _SHORT_BYTES for text in texts):
                return f"too large: RabbitMQ allows {_SHORT_BYTES} bytes for an id, a property or a header's name"
            if len(address) > _SHORT_BYTES // 4 and len(key_of(address)) > _SHORT_BYTES:
                return f"too large: RabbitMQ allows {_SHORT_BYTES} bytes for a key or a queue's name"
        return ""


def _from_jms(headers: dict[str, str]) -> None:
    expires, timestamp = headers.pop("expires", ""), headers.get("timestamp", "")
    if is_number(expires) and int(expires):
        headers["expiration"] = str(min(max(int(expires) - time.time_ns() // 1_000_000, 0), MAX_TTL_MS))
    if is_number(timestamp):
        headers["timestamp"] = str(int(timestamp) // 1000)


def _to_jms(headers: dict[str, str]) -> None:
    if "expiration" in headers:
        headers["expires"] = str(time.time_ns() // 1_000_000 + int(headers.pop("expiration")))
    if "timestamp" in headers and int(headers["timestamp"]) < _LAST_SECOND:
        headers["timestamp"] += "000"
    if "priority" in headers:
        headers["priority"] = str(min(int(headers["priority"]), 9))
