"""The calls under `$JS.API.STREAM`, and the account's info."""

from base64 import b64encode
from contextlib import closing
from typing import Final

from msgspec import Struct

from adapters.nats.convert import from_message
from adapters.nats.jetstream import stream_config, wire_format
from adapters.nats.jetstream.service import Caller
from adapters.nats.jetstream.stream_config import StreamConfig, config_of, read_extras, subjects_of
from adapters.nats.jetstream.wire_format import Answer, ApiError, Code, Count
from adapters.nats.subjects import to_subject
from broker.api import MAX_IN_FLIGHT, KeyFilter, Stream
from broker.model.errors import Inequivalent
from broker.model.identity import Right
from broker.model.settings import TOPIC_EXCHANGE, Binding
from broker.model.stream_settings import MAX_CONSUMERS, Start, StartAt, StreamEntry
from broker.model.topics import TopicTrie, overlap, steps_of

_SUBJECTS_PER_PAGE: Final = 100_000
_MOST_DELETED_SHOWN: Final = 100_000
_WILDCARDS: Final = frozenset({b"*", b"#"})


class _Info(Struct):
    subjects_filter: str = ""
    deleted_details: bool = False
    offset: Count = 0


class _Listing(Struct):
    subject: str = ""
    offset: Count = 0


class _Purge(Struct):
    filter: str = ""
    seq: Count = 0
    keep: Count = 0


class _Get(Struct):
    seq: Count = 0
    last_by_subj: str = ""
    next_by_subj: str = ""


class _Removal(Struct):
    seq: Count = 0
    no_erase: bool = False  # it only permits leaving the bytes in place


async def account(caller: Caller, names: list[str], body: bytes) -> Answer:
    streams = caller.session.streams.all()
    unlimited = ("max_memory", "max_storage", "max_streams", "memory_max_stream_bytes", "storage_max_stream_bytes")
    limits = {"max_consumers": MAX_CONSUMERS, "max_ack_pending": MAX_IN_FLIGHT, "max_bytes_required": False}
    calls = caller.service.calls[caller.session.vhost_name]
    return {
        "memory": 0,
        "storage": sum(stream.size for stream in streams),
        "streams": len(streams),
        "consumers": sum(len(caller.service.consumers.of(stream)) for stream in streams),
        "limits": dict.fromkeys(unlimited, -1) | limits,
        "api": {"total": calls["total"], "errors": calls["errors"]},
    }


async def create(caller: Caller, names: list[str], body: bytes) -> Answer:
    asked = stream_config.read_config(body, names[0])
    name, streams = caller.stream_name(names[0]), caller.session.streams
    config = stream_config.completed(asked)
    caller.session.check_queue(Right.CONFIGURE, name)
    if streams.has(name):
        stream = streams.find(name)
        current = config_of(stream, caller.session.bindings_to(name))
        if stream.config and not stream.is_from_file:
            is_same = stream_config.is_same(config, current)
        else:
            is_same = stream_config.asks_nothing_else(asked, current)
        if not is_same:
            where = ", in the route file" if stream.is_from_file else ""
            raise ApiError(Code.STREAM_NAME_IN_USE, f"stream name already in use with a different configuration{where}")
        return _describe(caller, stream)
    added, _ = _plan_bindings(caller, name, config, [])
    try:
        stream = streams.declare(name, stream_config.to_settings(config), stream_config.to_extras(config))
    except Inequivalent:
        raise ApiError(Code.STREAM_NAME_IN_USE, "stream name already in use by a queue") from None
    for binding in added:
        caller.session.bind(binding)
    return _describe(caller, stream) | {"did_create": True}


async def update(caller: Caller, names: list[str], body: bytes) -> Answer:
    config, session = stream_config.completed(stream_config.read_config(body, names[0])), caller.session
    stream = _changeable(caller, names[0])
    extras = read_extras(stream.config)
    for setting in ("deny_delete", "deny_purge"):
        if getattr(extras, setting) and not getattr(config, setting):
            raise ApiError(Code.STREAM_CONFIG, f"stream configuration update can not cancel {setting}")
    added, removed = _plan_bindings(caller, stream.name, config, session.bindings_to(stream.name))
    session.streams.update(stream.name, stream_config.to_settings(config), stream_config.to_extras(config))
    for binding in removed:
        session.unbind(binding)
    for binding in added:
        session.bind(binding)
    return _describe(caller, stream)


async def delete(caller: Caller, names: list[str], body: bytes) -> Answer:
    caller.session.streams.delete(_changeable(caller, names[0]).name)
    return {"success": True}


async def info(caller: Caller, names: list[str], body: bytes) -> Answer:
    request, stream = wire_format.read_request(body, _Info), caller.find(names[0])
    paging: Answer = {"total": 0, "offset": 0, "limit": 0}
    details: Answer = {}
    if request.subjects_filter:
        counts = await caller.open(names[0]).key_counts(_filter(request.subjects_filter))
        paging, keys = wire_format.page(sorted(counts), request.offset, _SUBJECTS_PER_PAGE)
        details = {"subjects": {to_subject(key).decode(): counts[key] for key in keys}}
    if request.deleted_details:
        details["deleted"] = _deleted(stream)
    caller.find(names[0])  # it may have been deleted meanwhile
    answer = _describe(caller, stream)
    answer["state"] |= {name: value for name, value in details.items() if value}
    return paging | answer


async def names(caller: Caller, names: list[str], body: bytes) -> Answer:
    paging, streams = _listed(caller, body, wire_format.NAMES_PER_PAGE)
    return paging | {"streams": [wire_format.shown_name(stream.name) for stream in streams]}


async def infos(caller: Caller, names: list[str], body: bytes) -> Answer:
    paging, streams = _listed(caller, body, wire_format.INFOS_PER_PAGE)
    return paging | {"streams": [_describe(caller, stream) for stream in streams]}


async def purge(caller: Caller, names: list[str], body: bytes) -> Answer:
    request, stream = wire_format.read_request(body, _Purge), caller.find(names[0])
    caller.session.check_queue(Right.CONFIGURE, stream.name)
    if request.seq and request.keep:
        raise ApiError(Code.BAD_REQUEST, "bad request: seq and keep exclude each other")
    if read_extras(stream.config).deny_purge:
        raise ApiError(Code.PURGE, "stream purge not permitted")
    purged = await caller.session.streams.purge(stream.name, request.seq or None, request.keep, _filter(request.filter))
    return {"success": True, "purged": purged}


async def get_message(caller: Caller, names: list[str], body: bytes) -> Answer:
    request, stream = wire_format.read_request(body, _Get), caller.open(names[0])
    if bool(request.last_by_subj) == bool(request.seq or request.next_by_subj):
        raise ApiError(Code.BAD_REQUEST, "bad request: give either seq, perhaps with next_by_subj, or last_by_subj")
    if (bucket := caller.session.login.delivery) is not None:
        await bucket.ready()
    entry = await _look_up(stream, request)
    if entry is None:
        raise ApiError(Code.NO_MESSAGE, "no message found")
    if bucket is not None:
        bucket.spend(1, len(entry.message.body))
    out = from_message(entry.message)
    parts = {name: b64encode(part).decode() for name, part in (("hdrs", out.headers), ("data", out.body)) if part}
    time = wire_format.time_text(entry.time_us)
    return {"message": {"subject": out.subject.decode(), "seq": entry.sequence, "time": time} | parts}


async def delete_message(caller: Caller, names: list[str], body: bytes) -> Answer:
    request, stream = wire_format.read_request(body, _Removal), caller.find(names[0])
    caller.session.check_queue(Right.CONFIGURE, stream.name)
    if read_extras(stream.config).deny_delete:
        raise ApiError(Code.MESSAGE_DELETE, "message delete not permitted")
    if not await caller.session.streams.remove(stream.name, request.seq):
        code = Code.MESSAGE_DELETE if request.seq > stream.last else Code.SEQUENCE_NOT_FOUND
        raise ApiError(code, f"sequence {request.seq} not found")
    return {"success": True}


def _changeable(caller: Caller, shown: str) -> Stream:
    stream = caller.find(shown)
    caller.session.check_queue(Right.CONFIGURE, stream.name)
    if stream.is_from_file:
        raise ApiError(Code.DENIED, f"the stream {shown!r} is declared in the route file, and is changed only there")
    return stream


def _plan_bindings(
    caller: Caller, name: str, config: StreamConfig, bound: list[Binding]
) -> tuple[list[Binding], list[Binding]]:
    """Those to add and those to remove. All is checked here, so that a refusal leaves nothing half done."""
    wanted = set(config.subjects)
    removed = [binding for binding in bound if not wanted.issuperset(subjects_of(binding))]
    kept = {subject for binding in bound if binding not in removed for subject in subjects_of(binding)}
    patterns = [
        wire_format.pattern_of(subject, Code.STREAM_CONFIG) for subject in config.subjects if subject not in kept
    ]
    added = [Binding(TOPIC_EXCHANGE, name, pattern) for pattern in patterns]
    for binding in added + removed:
        caller.session.check_queue(Right.WRITE, name)
        caller.session.check_subscribe(TOPIC_EXCHANGE, stream_config.pattern_of(binding) or b"")
    if added and _overlaps(patterns, _taken_patterns(caller, name)):
        raise ApiError(Code.SUBJECTS_OVERLAP, "subjects overlap with an existing stream")
    return added, removed


def _taken_patterns(caller: Caller, name: str) -> list[bytes]:
    """Of the other streams that JetStream made, also those that the user does not see."""
    with closing(caller.service.broker.connect_site(caller.session.vhost_name)) as site:
        others = [each for each in site.streams.all() if each.config and not each.is_from_file and each.name != name]
        return _patterns([binding for stream in others for binding in site.bindings_to(stream.name)])


def _patterns(bindings: list[Binding]) -> list[bytes]:
    return [pattern for binding in bindings if (pattern := stream_config.pattern_of(binding)) is not None]


def _overlaps(ours: list[bytes], theirs: list[bytes]) -> bool:
    if len(ours) == 1:
        steps = steps_of(ours[0])
        return any(overlap(steps, steps_of(other)) for other in theirs)
    # Long lists are mostly of plain subjects, and those need not be compared pair by pair.
    trie: TopicTrie[bytes] = TopicTrie()
    for pattern in theirs:
        trie.add(pattern, pattern)
    return any(
        trie.match(pattern) if _WILDCARDS.isdisjoint(pattern.split(b".")) else _overlaps([pattern], theirs)
        for pattern in ours
    )


def _listed(caller: Caller, body: bytes, limit: int) -> tuple[Answer, list[Stream]]:
    request, session = wire_format.read_request(body, _Listing), caller.session
    streams = session.streams.all()
    if request.subject:
        pattern = wire_format.pattern_of(request.subject, Code.BAD_REQUEST)
        streams = [each for each in streams if _overlaps([pattern], _patterns(session.bindings_to(each.name)))]
        streams.sort(key=lambda stream: not stream.config)  # clients take the first, and so does a publish
    return wire_format.page(streams, request.offset, limit)


def _describe(caller: Caller, stream: Stream) -> Answer:
    facts = stream.info()
    state = {
        "messages": facts.messages,
        "bytes": facts.bytes,
        "first_seq": facts.first if facts.last else 0,
        "first_ts": wire_format.time_text(facts.first_time_us),
        "last_seq": facts.last,
        "last_ts": wire_format.time_text(facts.last_time_us),
        "consumer_count": len(caller.service.consumers.of(stream)),
    }
    if holes := facts.last + 1 - facts.first - facts.messages:
        state["num_deleted"] = holes
    config = config_of(stream, caller.session.bindings_to(stream.name))
    return {"config": stream_config.shown(config), "created": wire_format.time_text(facts.created_us), "state": state}


def _deleted(stream: Stream) -> list[int]:
    if stream.last + 1 - stream.first - stream.count > _MOST_DELETED_SHOWN:
        raise ApiError(Code.BAD_REQUEST, f"deleted_details lists at most {_MOST_DELETED_SHOWN} messages")
    return stream.log.holes()


def _filter(subject: str) -> KeyFilter | None:
    return KeyFilter([wire_format.pattern_of(subject, Code.BAD_REQUEST)]) if subject not in ("", ">") else None


async def _look_up(stream: Stream, request: _Get) -> StreamEntry | None:
    if not (request.last_by_subj or request.next_by_subj):
        return await stream.get(request.seq)
    keys = _filter(request.last_by_subj or request.next_by_subj)
    sequence = await stream.resolve(Start(StartAt.LAST), keys) if request.last_by_subj else max(request.seq, 1)
    while sequence <= stream.committed and not stream.is_deleted:
        batch = await stream.read(sequence, 1, keys)
        if batch.entries:
            return batch.entries[0]
        sequence = batch.next
    return None
