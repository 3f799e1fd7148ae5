"""A NATS server as a kind of remote. An end with a `stream` uses JetStream, and one without uses core NATS."""

import re
from collections.abc import Iterator
from typing import Final

from adapters.link.descriptor import PATTERN_KEYS, Fault, Guarantee, RemoteKind, Routing, UrlPath, UrlScheme, Written
from adapters.link.specs import End
from broker.model.topic_syntax import REST

_UNFIT_IN_STREAM_NAME: Final = re.compile(r"[\s.*>/\\]")


class NatsKind(RemoteKind):
    name = "nats"
    label = title = "NATS"
    noun = "a NATS remote"
    guarantees = (
        Guarantee("JetStream", "Once", "Once, within the stream's duplicate window"),
        Guarantee(
            "Core NATS",
            "At most once: what is published while the link is disconnected is lost",
            "Done when the server has read it, even if nobody listens. A cut can repeat some.",
        ),
    )
    schemes = (UrlScheme("nats", 4222, "tls", 4222),)
    url_path = UrlPath.NONE
    routing = Routing.TOPICS
    source_keys = (*PATTERN_KEYS, "stream", "start")
    destination_keys = (*PATTERN_KEYS, "stream", "unroutable")
    connector = "adapters.nats.remote.connector:NatsConnector"

    def check_source(self, end: End, written: Written) -> Iterator[Fault]:
        if written.lacks("stream", *PATTERN_KEYS):
            yield Fault("`from` needs a `subject`, a `stream` or both")
        else:
            yield from _check_stream(end, written)

    def check_destination(self, end: End, written: Written) -> Iterator[Fault]:
        yield from _check_stream(end, written)
        if written.has("unroutable") and written.lacks("stream"):
            cause = "core NATS does not tell whether anyone received a message; leave `unroutable` out, or add `stream`"
            yield Fault(cause, "unroutable")

    def key_fault(self, key: bytes) -> str | None:
        words = key.split(b".")
        if REST in words[:-1]:
            return "NATS allows a wildcard for the rest only as the last level; write `*` for each level"
        if b"" in words or b" " in key:
            return "a NATS subject cannot hold a space or an empty level; write one without, as in `subject: a.b`"
        return None

    def needs_spool(self, source: End) -> bool:
        return source.stream is None

    def collects(self, source: End) -> bool:
        return source.stream is not None


def _check_stream(end: End, written: Written) -> Iterator[Fault]:
    if end.stream and _UNFIT_IN_STREAM_NAME.search(end.stream):
        cause = "the name of a NATS stream cannot hold a space, `.`, `*`, `>` or a slash; subjects go in `subject`"
        yield Fault(cause, "stream", at_value=True)
    if written.lacks("stream"):
        yield Fault("core NATS is at most once: an outage loses messages; a `stream` keeps them", is_warning=True)
