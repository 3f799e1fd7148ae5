"""A consumer's configuration as JetStream has it, and the core's settings for it."""

from collections.abc import Container
from functools import lru_cache
from typing import Annotated, Any, Final

from msgspec import Meta, Struct, json
from msgspec.structs import asdict, replace

from adapters.nats.jetstream import wire_format
from adapters.nats.jetstream.wire_format import (
    MILLISECOND,
    SECOND,
    ApiError,
    Code,
    Count,
    Description,
    Limit,
    Nanoseconds,
    milliseconds,
)
from adapters.nats.subjects import is_literal
from broker.api import MAX_IN_FLIGHT, Acks, ConsumerSettings
from broker.model.settings import Rate
from broker.model.stream_settings import Start, StartAt

LAST_PER_SUBJECT: Final = "last_per_subject"
SHORTEST_HEARTBEAT: Final = 100 * MILLISECOND

_ACKS: Final = {"none": Acks.NONE, "all": Acks.ALL, "explicit": Acks.EACH}
_STARTS: Final = {
    "all": StartAt.FIRST,
    "last": StartAt.LAST,
    "new": StartAt.NEXT,
    "by_start_sequence": StartAt.SEQUENCE,
    "by_start_time": StartAt.TIME,
    LAST_PER_SUBJECT: StartAt.NEXT,
}
_BUILT: Final[dict[str, Container[str]]] = {
    "ack_policy": _ACKS,
    "deliver_policy": _STARTS,
    "replay_policy": ("instant", "original"),
}
_FIXED: Final = (
    "durable_name", "deliver_policy", "opt_start_seq", "opt_start_time", "ack_policy", "replay_policy",
    "idle_heartbeat", "flow_control", "max_waiting", "mem_storage",
)  # fmt: skip


class ConsumerConfig(Struct, frozen=True):
    """A consumer's configuration, with JetStream's own names."""

    name: str = ""
    durable_name: str = ""
    description: Description = ""
    deliver_policy: str = "all"
    opt_start_seq: Count = 0
    opt_start_time: str = ""
    ack_policy: str = "none"
    ack_wait: Nanoseconds = 0
    max_deliver: Limit = 0
    backoff: Annotated[list[Nanoseconds], Meta(max_length=1000)] = []
    filter_subject: str = ""
    filter_subjects: Annotated[list[str], Meta(max_length=256)] = []
    replay_policy: str = "instant"
    rate_limit_bps: Count = 0
    max_ack_pending: Limit = 0
    headers_only: bool = False
    inactive_threshold: Nanoseconds = 0
    num_replicas: int = 0
    mem_storage: bool = False
    metadata: dict[str, str] = {}
    # Push
    deliver_subject: str = ""
    deliver_group: str = ""
    idle_heartbeat: Nanoseconds = 0
    flow_control: bool = False
    # Pull
    max_waiting: Count = 0
    max_batch: Count = 0
    max_expires: Nanoseconds = 0
    max_bytes: Count = 0

    @property
    def filters(self) -> list[str]:
        return [self.filter_subject] if self.filter_subject else self.filter_subjects


def read_config(given: dict[str, Any]) -> ConsumerConfig:
    config = wire_format.read_fields(given, ConsumerConfig, Code.BAD_REQUEST, {"priority_policy": "none"})
    wire_format.check_supported(config, _BUILT, config.num_replicas, Code.BAD_REQUEST)
    if config.filter_subject and config.filter_subjects:
        raise ApiError(Code.BAD_REQUEST, "filter_subject and filter_subjects exclude each other")
    if config.max_ack_pending > MAX_IN_FLIGHT:
        raise ApiError(Code.TOO_MANY_PENDING, f"consumer max ack pending exceeds system limit of {MAX_IN_FLIGHT}")
    if config.backoff and 0 < config.max_deliver <= len(config.backoff):
        raise ApiError(Code.BACKOFF, "max deliver is required to be > length of backoff values")
    _check_start(config)
    _check_push(config) if config.deliver_subject else _check_pull(config)
    has_acks = config.ack_policy != "none"
    return replace(
        config,
        ack_wait=config.backoff[0] if config.backoff else config.ack_wait or (30 * SECOND if has_acks else 0),
        max_deliver=config.max_deliver or -1,
        max_ack_pending=config.max_ack_pending or (1000 if has_acks else 0),
        max_waiting=0 if config.deliver_subject else config.max_waiting or 512,
        inactive_threshold=config.inactive_threshold or (0 if config.durable_name else 5 * SECOND),
    )


def check_update(old: ConsumerConfig, new: ConsumerConfig) -> None:
    if bool(old.deliver_subject) != bool(new.deliver_subject):
        raise ApiError(Code.CONSUMER_CREATE, "a consumer can not be updated from push to pull, or from pull to push")
    for setting in _FIXED:
        if getattr(old, setting) != getattr(new, setting):
            raise ApiError(Code.CONSUMER_CREATE, f"{setting.replace('_', ' ')} can not be updated")


def to_settings(config: ConsumerConfig) -> ConsumerSettings:
    patterns = tuple(wire_format.pattern_of(subject, Code.BAD_REQUEST) for subject in config.filters)
    return ConsumerSettings(
        is_durable=bool(config.durable_name) and not config.mem_storage,
        patterns=() if ">" in config.filters else patterns,
        acks=_ACKS[config.ack_policy],
        ack_waits_ms=tuple(max(milliseconds(wait), 1) for wait in config.backoff or [config.ack_wait]),
        max_deliveries=config.max_deliver if config.max_deliver > 0 else None,
        max_in_flight=config.max_ack_pending if config.max_ack_pending > 0 else MAX_IN_FLIGHT,
        rate=Rate(config.rate_limit_bps / 8, counts_bytes=True) if config.rate_limit_bps else None,
        keeps_intervals=config.replay_policy == "original",
        unused_ms=milliseconds(config.inactive_threshold) or None,
        config=json.encode(shown(config)),
    )


def to_start(config: ConsumerConfig) -> Start:
    value = wire_format.time_of(config.opt_start_time) if config.opt_start_time else config.opt_start_seq
    return Start(_STARTS[config.deliver_policy], value)


@lru_cache(1024)
def stored_config(stored: bytes) -> ConsumerConfig:
    return json.decode(stored, type=ConsumerConfig)


def shown(config: ConsumerConfig) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if value or name == "num_replicas"}


def _check_start(config: ConsumerConfig) -> None:
    policy = config.deliver_policy
    for setting, owner in (("opt_start_seq", "by_start_sequence"), ("opt_start_time", "by_start_time")):
        if bool(getattr(config, setting)) != (policy == owner):
            state = "not" if policy == owner else "also"
            raise ApiError(Code.DELIVER_POLICY, f"consumer delivery policy is {policy}, but {setting} is {state} set")
    if policy == LAST_PER_SUBJECT and not config.filters:
        raise ApiError(Code.DELIVER_POLICY, f"consumer delivery policy is {policy}, but filter_subject is not set")


def _check_push(config: ConsumerConfig) -> None:
    wire_format.pattern_of(config.deliver_subject, Code.BAD_REQUEST)
    if not is_literal(config.deliver_subject.encode()):
        raise ApiError(Code.DELIVER_WILDCARDS, "consumer deliver subject has wildcards")
    for setting in ("max_waiting", "max_batch", "max_expires", "max_bytes"):
        if getattr(config, setting):
            raise ApiError(Code.PUSH_MAX_WAITING, f"consumer in push mode can not set {setting.replace('_', ' ')}")
    if config.max_ack_pending > 0 and config.ack_policy == "none":
        raise ApiError(Code.PENDING_NEEDS_ACKS, "consumer requires ack policy for max ack pending")
    if 0 < config.idle_heartbeat < SHORTEST_HEARTBEAT:
        raise ApiError(Code.SMALL_HEARTBEAT, "consumer idle heartbeat needs to be >= 100ms")
    if config.flow_control and not config.idle_heartbeat:
        raise ApiError(Code.FLOW_CONTROL_NEEDS_HEARTBEAT, "consumer with flow control also needs heartbeats")


def _check_pull(config: ConsumerConfig) -> None:
    if config.rate_limit_bps:
        raise ApiError(Code.PULL_RATE, "consumer in pull mode can not have rate limit set")
    if config.idle_heartbeat:
        raise ApiError(Code.PULL_HEARTBEAT, "consumer idle heartbeat requires a push based consumer")
    if config.flow_control:
        raise ApiError(Code.PULL_FLOW_CONTROL, "consumer flow control requires a push based consumer")
    if config.deliver_group:
        raise ApiError(Code.BAD_REQUEST, "consumer deliver group requires a push based consumer")
