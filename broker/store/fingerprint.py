"""The part of a message's properties that dedup compares."""

import json
import re
from functools import lru_cache
from typing import Final

from broker.model.message import Message
from broker.model.properties import AMQP10, NEUTRAL, properties_of

# These differ between two sendings of one message. Names are compared in lower case.
_OF_TRACING: Final = (
    r"traceparent|tracestate|baggage|b3|x-b3-.*|uber-trace-id|uberctx-.*|ot-tracer-.*|ot-baggage-.*|sentry-trace"
    r"|x-amzn-trace-id|awstraceheader|x-cloud-trace-context|grpc-trace-bin|diagnostic-id|x-request-id|x-datadog-.*"
    r"|dd-pathway-ctx.*|newrelic|elastic-apm-traceparent|sw8(-.*)?|x[-_]instana[-_].*|x-dynatrace|dtdtracetaginfo"
)
_OF_BROKERS: Final = (
    r"x-delivery-count|x-acquired-count|x-received-from|x-shovelled.*|x-routed-by|timestamp_in_ms|x-stream-offset"
    r"|x-routing-key|x-exchange|x-parked-.*|x-crossdock-.*|jmsxdeliverycount|redelivered|redelivery-counter|expires"
    r"|_amq_.*|x-opt-(enqueued-time|ingress-time|sequence-number|offset|locked-until|lock-token)"
    r"|nats-(expected-.*|trace-.*|stream|stream-source|subject|sequence|last-sequence|time-stamp|pin-id)"
)
_is_incidental: Final = re.compile(f"{_OF_TRACING}|{_OF_BROKERS}", re.IGNORECASE).fullmatch
_LONGEST_CACHED: Final = 1024


class _Shape:
    """The properties that were last fingerprinted, around their id."""

    def __init__(self) -> None:
        self.format = self.length = -1
        self.before = self.after = self.fingerprint = b""


_last: Final = _Shape()


def header_fingerprint(message: Message) -> bytes:
    """Empty for a message without such headers."""
    raw = message.properties
    if not raw:
        return b""
    format, message_id = message.format, message.id
    if len(raw) > _LONGEST_CACHED:
        return _fingerprint(format, raw)
    # A publisher's messages mostly differ only in their ids. With the id blanked, one decoding serves them all.
    # The formats left out may hold the id in another form or not at all, so a match there could be something else.
    if not message_id or format in (NEUTRAL, AMQP10) or raw.count(message_id) != 1:
        return _cached(format, raw)
    if format == _last.format and len(message_id) == _last.length and raw == _last.before + message_id + _last.after:
        return _last.fingerprint
    before, _, after = raw.partition(message_id)
    fingerprint = _cached(format, before + b"0" * len(message_id) + after)
    _last.format, _last.length, _last.fingerprint = format, len(message_id), fingerprint
    _last.before, _last.after = before, after
    return fingerprint


def _fingerprint(format: int, raw: bytes) -> bytes:
    properties = properties_of(Message("", b"", b"", format, raw))
    kept = {name: value for name, value in properties.headers.items() if not _is_incidental(name)}
    # These two say what the message is and what it answers. Some protocols carry them as headers.
    content = [kept, properties.type, properties.correlation_id]
    return json.dumps(content, sort_keys=True, default=repr).encode() if any(content) else b""


_cached: Final = lru_cache(maxsize=256)(_fingerprint)
