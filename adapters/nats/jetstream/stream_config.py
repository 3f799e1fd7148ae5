"""A stream's configuration as JetStream has it, to and from the core's settings and bindings."""

from functools import lru_cache
from typing import Annotated, Any, Final

from msgspec import Meta, Struct, json
from msgspec.structs import asdict, replace

from adapters.nats.jetstream import wire_format
from adapters.nats.jetstream.wire_format import MILLISECOND, SECOND, ApiError, Code, Description, Limit, Nanoseconds
from adapters.nats.subjects import subjects_for
from broker.api import Stream
from broker.model.settings import TOPIC_EXCHANGE, Binding, Conflict, DedupSettings
from broker.model.stream_settings import StreamSettings
from broker.model.topic_syntax import REST

FROM_THE_FILE: Final = "Declared in the route file, and changed only there."

_DUPLICATE_WINDOW: Final = 120 * SECOND
_SHORTEST_AGE: Final = 100 * MILLISECOND
_BUILT: Final = {"retention": ("limits",), "storage": ("file",), "discard": ("old", "new")}
_OFF: Final = {"max_msgs_per_subject": -1, "compression": "none", "persist_mode": "default"}
# Clients expect these in an answer.
_ALWAYS: Final = {"max_msgs_per_subject": -1} | dict.fromkeys(
    ("allow_direct", "mirror_direct", "sealed", "allow_rollup_hdrs"), False
)


class Extras(Struct, frozen=True, kw_only=True):
    """What the core does not know of. It is kept in `Stream.config`."""

    description: Description = ""
    max_consumers: Limit = -1
    no_ack: bool = False
    deny_delete: bool = False
    deny_purge: bool = False
    metadata: dict[str, str] = {}


class StreamConfig(Extras, frozen=True, kw_only=True):
    """A stream's configuration, with JetStream's own names."""

    name: str = ""
    subjects: Annotated[list[str], Meta(max_length=1000)] = []
    retention: str = "limits"
    storage: str = "file"
    discard: str = "old"
    num_replicas: int = 1
    max_msgs: Limit = -1
    max_bytes: Limit = -1
    max_msg_size: Limit = -1
    max_age: Nanoseconds = 0
    duplicate_window: Nanoseconds = 0


def read_config(body: bytes, name: str) -> StreamConfig:
    """Without the defaults that depend on other settings."""
    config = wire_format.read_fields(wire_format.read_object(body), StreamConfig, Code.STREAM_CONFIG, _OFF)
    if config.name != name:
        raise ApiError(Code.STREAM_NAME_MISMATCH, "stream name in subject does not match request")
    wire_format.check_name(name, "stream", Code.STREAM_CONFIG)
    wire_format.check_supported(config, _BUILT, config.num_replicas, Code.STREAM_CONFIG)
    if 0 < config.max_age < _SHORTEST_AGE:
        raise ApiError(Code.STREAM_CONFIG, "max age needs to be >= 100ms")
    if 0 < config.max_age < config.duplicate_window:
        raise ApiError(Code.STREAM_CONFIG, "the duplicate window cannot be larger than max age")
    if len(set(config.subjects)) < len(config.subjects):
        raise ApiError(Code.STREAM_CONFIG, "duplicate subjects detected")
    for subject in config.subjects:
        wire_format.pattern_of(subject, Code.STREAM_CONFIG)
        if subject.startswith("$JS."):
            raise ApiError(Code.STREAM_CONFIG, "subjects overlap with jetstream api")
    return replace(
        config,
        num_replicas=1,
        max_age=wire_format.milliseconds(config.max_age) * MILLISECOND,
        duplicate_window=wire_format.milliseconds(config.duplicate_window) * MILLISECOND,
        **{limit: getattr(config, limit) or -1 for limit in ("max_msgs", "max_bytes", "max_msg_size", "max_consumers")},
    )


def completed(config: StreamConfig) -> StreamConfig:
    window = config.duplicate_window or min(_DUPLICATE_WINDOW, config.max_age or _DUPLICATE_WINDOW)
    return replace(config, subjects=config.subjects or [config.name], duplicate_window=window)


def asks_nothing_else(asked: StreamConfig, current: StreamConfig) -> bool:
    """Whether all that it sets is so already."""
    unset = StreamConfig()
    return set(asked.subjects) <= set(current.subjects) and all(
        getattr(asked, name) in (getattr(unset, name), getattr(current, name))
        for name in StreamConfig.__struct_fields__
        if name != "subjects"
    )


def is_same(left: StreamConfig, right: StreamConfig) -> bool:
    return replace(left, subjects=sorted(left.subjects)) == replace(right, subjects=sorted(right.subjects))


def to_settings(config: StreamConfig) -> StreamSettings:
    return StreamSettings(
        max_age_ms=config.max_age // MILLISECOND or None,
        max_length=_limit(config.max_msgs),
        max_bytes=_limit(config.max_bytes),
        max_message_size=_limit(config.max_msg_size),
        discard_new=config.discard == "new",
        dedup=DedupSettings(config.duplicate_window // MILLISECOND, by=("id",), conflict=Conflict.DROP),
    )


def to_extras(config: StreamConfig) -> bytes:
    return json.encode({name: getattr(config, name) for name in Extras.__struct_fields__})


@lru_cache(256)
def read_extras(stored: bytes) -> Extras:
    return json.decode(stored, type=Extras) if stored else Extras()


def config_of(stream: Stream, bindings: list[Binding]) -> StreamConfig:
    settings, extras = stream.settings, read_extras(stream.config)
    config = StreamConfig(
        name=wire_format.shown_name(stream.name),
        subjects=list(dict.fromkeys(subject for binding in bindings for subject in subjects_of(binding))),
        discard="new" if settings.discard_new else "old",
        max_msgs=settings.max_length or -1,
        max_bytes=settings.max_bytes or -1,
        max_msg_size=settings.max_message_size or -1,
        max_age=(settings.max_age_ms or 0) * MILLISECOND,
        duplicate_window=0 if settings.dedup is None else settings.dedup.window_ms * MILLISECOND,
        **asdict(extras),
    )
    return replace(config, description=FROM_THE_FILE) if stream.is_from_file else config


def shown(config: StreamConfig) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if value not in ("", {})} | _ALWAYS


def pattern_of(binding: Binding) -> bytes | None:
    """None if NATS clients do not publish there."""
    if binding.source != TOPIC_EXCHANGE:
        return None
    return REST if binding.every else binding.key


def subjects_of(binding: Binding) -> list[str]:
    pattern = pattern_of(binding)
    return [] if pattern is None else [subject.decode() for subject in subjects_for([pattern])[0]]


def _limit(value: int) -> int | None:
    return value if value > 0 else None
