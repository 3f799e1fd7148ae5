"""The calls under `$JS.API.CONSUMER`, but for pulling."""

import secrets
from typing import Any, Final, Literal

from msgspec import Struct
from msgspec.structs import replace

from adapters.nats.codec import Publish
from adapters.nats.convert import to_message
from adapters.nats.jetstream import consumer_config, wire_format
from adapters.nats.jetstream.consumer_config import LAST_PER_SUBJECT, ConsumerConfig, stored_config
from adapters.nats.jetstream.service import Caller
from adapters.nats.jetstream.stream_config import read_extras
from adapters.nats.jetstream.wire_format import Answer, ApiError, Code, Count
from broker.api import ConsumerGroup, KeyFilter, Stream
from broker.model.errors import Reason, Refused

_COUNTING_SECONDS: Final = 1.0  # clients wait 5 for an answer


class _Creation(Struct):
    stream_name: str = ""
    config: dict[str, Any] | None = None
    action: Literal["create", "update", "either"] = "either"


class _Listing(Struct):
    offset: Count = 0


async def create(caller: Caller, names: list[str], body: bytes) -> Answer:
    """`names` are the stream's, and perhaps the consumer's and the tokens of its filter."""
    request = wire_format.read_request(body, _Creation)
    if request.stream_name != names[0]:
        raise ApiError(Code.STREAM_NAME_MISMATCH, "stream name in subject does not match request")
    stream = caller.open(names[0])
    if request.config is None:
        raise ApiError(Code.CONSUMER_CONFIG_MISSING, "consumer config required")
    config = consumer_config.read_config(request.config)
    name = _name_of(config, names)
    config = replace(config, name=name)
    settings = consumer_config.to_settings(config)
    if config.deliver_subject:
        _check_deliver_subject(caller, stream, config.deliver_subject.encode())
    consumers, session = caller.service.consumers, caller.session
    start, picks = 0, list[int]()
    if name not in consumers.of(stream):
        if request.action == "update":
            raise ApiError(Code.CONSUMER_DOES_NOT_EXIST, "consumer does not exist")
        start, picks = await _find_start(stream, config, KeyFilter(settings.patterns) if settings.patterns else None)
    consumer = consumers.of(stream).get(name)  # another client may have made it meanwhile
    if consumer is not None:
        _update(caller, consumer, config, request.action)
        return await _describe(caller, consumer, _COUNTING_SECONDS)
    if 0 < read_extras(stream.config).max_consumers <= len(consumers.of(stream)):
        raise ApiError(Code.TOO_MANY_CONSUMERS, "maximum consumers limit reached")
    try:
        consumer = consumers.create(stream, session.vhost_name, name, session.identity.user, settings, start, picks)
    except Refused as refusal:
        raise ApiError(Code.TOO_MANY_CONSUMERS, refusal.text) if refusal.reason is Reason.BUSY else refusal from None
    answer = await _describe(caller, consumer, _COUNTING_SECONDS)  # as it is before the first delivery
    caller.service.connect(consumer)
    return answer


async def info(caller: Caller, names: list[str], body: bytes) -> Answer:
    return await _describe(caller, caller.consumer(caller.find(names[0]), names[1]), _COUNTING_SECONDS)


async def delete(caller: Caller, names: list[str], body: bytes) -> Answer:
    consumer = caller.consumer(caller.find(names[0]), names[1])
    caller.check_may_change(consumer)
    consumer.delete()
    return {"success": True}


async def names(caller: Caller, names: list[str], body: bytes) -> Answer:
    paging, consumers = _listed(caller, names[0], body, wire_format.NAMES_PER_PAGE)
    return paging | {"consumers": [consumer.name for consumer in consumers]}


async def infos(caller: Caller, names: list[str], body: bytes) -> Answer:
    paging, consumers = _listed(caller, names[0], body, wire_format.INFOS_PER_PAGE)
    seconds = _COUNTING_SECONDS / max(len(consumers), 1)
    return paging | {"consumers": [await _describe(caller, consumer, seconds) for consumer in consumers]}


def _name_of(config: ConsumerConfig, names: list[str]) -> str:
    given = {name for name in (config.name, config.durable_name, *names[1:2]) if name}
    if len(given) > 1:
        raise ApiError(Code.CONSUMER_NAME_MISMATCH, "the consumer's names in the subject and the request differ")
    if names[2:] and ".".join(names[2:]) != config.filter_subject:
        raise ApiError(Code.BAD_REQUEST, "the filter in the subject does not match filter_subject")
    name = given.pop() if given else secrets.token_hex(8)
    wire_format.check_name(name, "consumer", Code.CONSUMER_NAME)
    return name


def _check_deliver_subject(caller: Caller, stream: Stream, subject: bytes) -> None:
    """It is judged as a reply subject: the user's own, or one to which it may publish."""
    probe = to_message(Publish(subject, subject, b"", b""))
    caller.session.check_reply_address(probe)
    if stream.config and stream in caller.session.streams.receivers(probe):
        raise ApiError(Code.DELIVER_CYCLE, "consumer deliver subject forms a cycle")


async def _find_start(stream: Stream, config: ConsumerConfig, keys: KeyFilter | None) -> tuple[int, list[int]]:
    if config.deliver_policy != LAST_PER_SUBJECT:
        return await stream.resolve(consumer_config.to_start(config), keys), []
    start = stream.committed + 1
    return start, [sequence for sequence in await stream.last_per_key(keys) if sequence < start]


def _update(caller: Caller, consumer: ConsumerGroup, config: ConsumerConfig, action: str) -> None:
    old = stored_config(consumer.settings.config)
    if old == config:
        return
    if action == "create":
        raise ApiError(Code.CONSUMER_EXISTS, "consumer already exists")
    caller.check_may_change(consumer)
    consumer_config.check_update(old, config)
    is_moved = (old.deliver_subject, old.deliver_group) != (config.deliver_subject, config.deliver_group)
    if is_moved and consumer.members:
        raise ApiError(Code.CONSUMER_NAME_IN_USE, "consumer name already in use")
    caller.service.consumers.configure(consumer, consumer_config.to_settings(config))
    caller.service.connect(consumer)


def _listed(caller: Caller, stream: str, body: bytes, limit: int) -> tuple[Answer, list[ConsumerGroup]]:
    request, named = wire_format.read_request(body, _Listing), caller.service.consumers.of(caller.find(stream))
    return wire_format.page([named[name] for name in sorted(named)], request.offset, limit)


async def _describe(caller: Caller, consumer: ConsumerGroup, counting_seconds: float) -> Answer:
    lag, config = await consumer.count_lag(counting_seconds), stored_config(consumer.settings.config)
    delivered, oldest = (consumer.deliveries, consumer.position() - 1), consumer.pending.oldest()
    floor = delivered if oldest is None else (oldest.number - 1, oldest.sequence - 1)
    answer = {
        "stream_name": wire_format.shown_name(consumer.stream.name),
        "name": consumer.name,
        "created": wire_format.time_text(consumer.definition.created_us),
        "config": consumer_config.shown(config),
        "delivered": {"consumer_seq": delivered[0], "stream_seq": delivered[1]},
        "ack_floor": {"consumer_seq": floor[0], "stream_seq": floor[1] if floor[0] else 0},
        "num_ack_pending": consumer.pending.count,
        "num_redelivered": consumer.pending.redelivered,
        "num_waiting": 0 if config.deliver_subject else len(consumer.members),
        "num_pending": lag,
    }
    return answer | {"push_bound": True} if config.deliver_subject and consumer.members else answer
