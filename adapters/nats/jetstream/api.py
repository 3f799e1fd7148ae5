"""Which subject under `$JS.API` is which call."""

from collections.abc import Awaitable, Callable
from typing import Final, NamedTuple

from msgspec import json

from adapters.nats.jetstream import consumer_api, stream_api
from adapters.nats.jetstream.caller import Caller
from adapters.nats.jetstream.errors import ApiError, Code, unsupported
from adapters.nats.jetstream.wire_format import Answer
from broker.model.errors import Refused

_ANY: Final = 1 << 16


class _Call(NamedTuple):
    serve: Callable[[Caller, list[str], bytes], Awaitable[Answer]]
    kind: str  # of its answer
    fewest_names: int
    most_names: int


_CALLS: Final = {
    "INFO": _Call(stream_api.account, "account_info", 0, 0),
    "STREAM.CREATE": _Call(stream_api.create, "stream_create", 1, 1),
    "STREAM.UPDATE": _Call(stream_api.update, "stream_update", 1, 1),
    "STREAM.DELETE": _Call(stream_api.delete, "stream_delete", 1, 1),
    "STREAM.INFO": _Call(stream_api.info, "stream_info", 1, 1),
    "STREAM.NAMES": _Call(stream_api.names, "stream_names", 0, 0),
    "STREAM.LIST": _Call(stream_api.infos, "stream_list", 0, 0),
    "STREAM.PURGE": _Call(stream_api.purge, "stream_purge", 1, 1),
    "STREAM.MSG.GET": _Call(stream_api.get_message, "stream_msg_get", 1, 1),
    "STREAM.MSG.DELETE": _Call(stream_api.delete_message, "stream_msg_delete", 1, 1),
    "CONSUMER.CREATE": _Call(consumer_api.create, "consumer_create", 1, _ANY),
    "CONSUMER.DURABLE.CREATE": _Call(consumer_api.create, "consumer_create", 2, 2),
    "CONSUMER.INFO": _Call(consumer_api.info, "consumer_info", 2, 2),
    "CONSUMER.DELETE": _Call(consumer_api.delete, "consumer_delete", 2, 2),
    "CONSUMER.NAMES": _Call(consumer_api.names, "consumer_names", 1, 1),
    "CONSUMER.LIST": _Call(consumer_api.infos, "consumer_list", 1, 1),
}


async def answer(caller: Caller, subject: str, body: bytes) -> bytes:
    """`subject` is what follows `$JS.API.`."""
    calls, shown = caller.service.calls[caller.session.vhost_name], {}
    try:
        call, names = _find(subject)
        shown["type"] = f"io.nats.jetstream.api.v1.{call.kind}_response"
        return json.encode(shown | await call.serve(caller, names, body))
    except (ApiError, Refused) as error:
        calls["errors"] += 1
        return json.encode(shown | {"error": (error if isinstance(error, ApiError) else ApiError.of(error)).shown()})
    finally:
        calls["total"] += 1


def _find(subject: str) -> tuple[_Call, list[str]]:
    tokens = subject.split(".")
    for length in (1, 2, 3):
        call, names = _CALLS.get(".".join(tokens[:length])), tokens[length:]
        if call is not None and call.fewest_names <= len(names) <= call.most_names:
            return call, names
    raise unsupported(Code.BAD_REQUEST, f"the call $JS.API.{subject[:200]}")
