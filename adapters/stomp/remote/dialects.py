"""What brokers mean by the headers and destinations that STOMP leaves open."""

import re
import time
from typing import Final

from adapters.stomp.codec import Frame, StompError, is_number
from adapters.stomp.convert import ID, message_headers, to_message
from adapters.stomp.destinations import DestinationType, Kind, parse_destination, type_in_name
from broker.model.message import MAX_KEY, MAX_TTL_MS, Message
from broker.model.settings import TOPIC_EXCHANGE

# How each names itself in `server`.
CLASSIC: Final = "ActiveMQ/"
ARTEMIS: Final = "ActiveMQ-Artemis"

_DISPLACED: Final = "x-original-"
_OF_ONE_DELIVERY: Final = (
    *("destination", "subscription", "ack", "redelivered", "receipt", "content-length"),
    *("x-delivery-count", "x-acquired-count"),
)
_LIMITS: Final = (("priority", 255), ("expiration", MAX_TTL_MS))
_AMQP_SHORT: Final = (ID, "correlation-id", "content-type", "content-encoding", "reply-to", "type", "app-id")
_SHORT_BYTES: Final = 255
_LAST_SECOND: Final = 10**11  # a larger timestamp counts milliseconds already

# On a SEND these declare the queue, send further copies, delay or drop the message, or end the connection.
_steers_rabbitmq: Final = re.compile(
    "durable|auto-delete|exclusive|CC|BCC|user-id|x-(?:queue-(?:name|type)|dead-letter-(?:exchange|routing-key)"
    "|expires|message-ttl|max-(?:age|length|length-bytes|priority)|stream-.*-bytes|single-active-consumer|overflow"
    "|delay|death|delivery-count|deduplication-header)"
).fullmatch
# For Classic and Artemis alike. These route, schedule, expire, retain or deduplicate a message, vouch for its sender,
# or say how to convert it for a consumer. A message's group is the publisher's to choose, like its priority.
_steers_activemq: Final = re.compile(
    "expires|originalExpiration|destination-type|transformation(?:-error)?|amq-msg-type|scheduledJobId"
    r"|NATIVE_MESSAGE_ID|(?:AMQ_SCHEDULE|ActiveMQ\.|_+(?:AMQ|HQ|HDR)|mqtt\.|JMS(?!XGroup(?:ID|Seq)\Z)).*",
    re.DOTALL,
).fullmatch
# A temporary reply address has the broker make a queue on the link's connection. RabbitMQ also fails on any address
# that it cannot read, and on that of direct replies.
_find_temporary: Final = re.compile("/temp-(?:queue|topic)").search
_suits_rabbitmq: Final = re.compile(
    r"(?!amq\.rabbitmq\.reply-to\Z)[^/]*|/(?:queue|topic|amq/queue)/[^/]+|/exchange/[^/]+(?:/[^/]*)?|/reply-queue/.+"
).fullmatch


def exchange_of(destination: str, type: DestinationType | None = None) -> str | None:
    """None for a queue, whose messages are moved rather than copied."""
    if destination.startswith(Kind.EXCHANGE.value):
        return destination.removeprefix(Kind.EXCHANGE.value).partition("/")[0]
    return TOPIC_EXCHANGE if (type or type_in_name(destination)) is DestinationType.TOPIC else None


def key_of(destination: str) -> bytes:
    try:
        return parse_destination(destination).key[:MAX_KEY]
    except StompError:  # a name that RabbitMQ would not allow
        return destination.split("/", 2)[-1].encode()[:MAX_KEY]


class Dialect:
    """One broker's reading of STOMP, chosen by the name that it gives at the login."""

    def __init__(self, server: str) -> None:
        self.is_rabbitmq = server.startswith("RabbitMQ")
        self.is_classic = server.startswith(CLASSIC)
        self.is_artemis = server.startswith(ARTEMIS)
        self.is_activemq = self.is_classic or self.is_artemis
        self._steers = _steers_activemq if self.is_activemq else _steers_rabbitmq

    def prefix_for(self, destination: str, type: DestinationType | None) -> str:
        """What makes a bare name a topic. Artemis would take it as part of the name, and is told by a header."""
        is_bare_topic = type is DestinationType.TOPIC and type_in_name(destination) is None
        return Kind.TOPIC.value if is_bare_topic and not self.is_artemis else ""

    def broker_id(self, frame: Frame) -> str:
        """The broker's name for a message, the same at each delivery. Empty where it has none."""
        id = frame.headers.get("message-id", "") if self.is_activemq else ""
        return id.rpartition(",")[2] if self.is_artemis else id  # there the consumer's number comes first

    def returns_of(self, frame: Frame) -> int:
        """How often at least a redelivered message has gone back to a queue that counts that. 0 at any other."""
        if not self.is_rabbitmq:
            return int(self.is_artemis)
        counts = [frame.headers.get(name, "") for name in ("x-delivery-count", "x-acquired-count")]
        return max([int(count) for count in counts if is_number(count)], default=0)

    def to_message(self, frame: Frame, type: DestinationType | None = None) -> Message:
        """Never fails, whatever the headers hold."""
        headers = frame.headers
        destination = headers.get("destination", "")
        for name in _OF_ONE_DELIVERY:
            headers.pop(name, None)
        broker_id = headers.pop("message-id", "")
        if self.is_classic and not headers.get(ID):  # the others number deliveries, or reuse numbers
            headers[ID] = broker_id
        if self.is_activemq:
            _from_jms(headers)
        for name, most in _LIMITS:
            if name in headers and not (is_number(headers[name]) and int(headers[name]) <= most):
                _displace(headers, name)
        exchange = exchange_of(destination, type if self.is_artemis else None)
        return to_message(exchange or "", key_of(destination), headers, frame.body)

    def headers_of(self, message: Message) -> dict[str, str]:
        """A publisher's header must not steer the broker with the link's rights. One that a link added may."""
        headers, added = message_headers(message), message.added or ()
        for name in list(filter(self._steers, headers)):
            if name not in added:
                _displace(headers, name)
        for name in ("timestamp", "priority", "expiration", "JMSXGroupSeq"):
            if name in headers and not is_number(headers[name].removeprefix("-" if name == "JMSXGroupSeq" else "")):
                _displace(headers, name)
        if "reply-to" in headers and not self._may_reply_to(headers["reply-to"]):
            _displace(headers, "reply-to")
        # The source lets go of it at the receipt, which for a transient message does not outlast a restart.
        headers["persistent"] = "true"
        if self.is_activemq:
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

    def _may_reply_to(self, address: str) -> bool:
        return not _find_temporary(address) and not (self.is_rabbitmq and not _suits_rabbitmq(address))


def _displace(headers: dict[str, str], name: str) -> None:
    value = headers.pop(name)
    while (name := _DISPLACED + name) in headers:
        pass
    headers[name] = value


def _from_jms(headers: dict[str, str]) -> None:
    headers.pop("destination-type", None)
    if "_AMQ_GROUP_ID" in headers:
        headers["JMSXGroupID"] = headers.pop("_AMQ_GROUP_ID")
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
