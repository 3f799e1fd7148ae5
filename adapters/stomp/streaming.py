"""What a SUBSCRIBE to a stream must say, and where its `x-stream-offset` starts."""

import re

from adapters.stomp.codec import StompError, shown
from broker.model.stream_settings import Start, StartAt, at_offset, parse_start
from broker.model.x_arguments import STREAM_OFFSET
from broker.queues.subscription import UNLIMITED, Terms


def check_stream_terms(terms: Terms) -> None:
    if terms.auto_ack:
        raise StompError("automatic acknowledgement not supported by stream queues: use ack:client")
    if terms.prefetch == UNLIMITED:
        raise StompError("consumer prefetch count is not set: a subscription to a stream needs 'prefetch-count'")


def start_in(headers: dict[str, str]) -> Start:
    text = headers.get(STREAM_OFFSET, "next")
    if found := re.fullmatch(r"(?:offset=)?([0-9]{1,18})", text):
        return at_offset(int(found[1]))
    if found := re.fullmatch(r"timestamp=([0-9]{1,12})", text):
        return Start(StartAt.TIME, int(found[1]) * 1_000_000)
    try:
        return parse_start(text)
    except ValueError:
        forms = (
            "first, last, next, offset=N, timestamp=SECONDS, a time such as 2030-01-31T08:00:00Z or a span such as 10m"
        )
        raise StompError(f"the header {STREAM_OFFSET!r} must be {forms}, not {shown(text)}") from None
