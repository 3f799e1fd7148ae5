"""What another route file would change on the running site, which backlogs that touches, and what stands in its way."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final, Literal

from broker.api import Broker
from broker.inspect import views
from broker.inspect.queue_scans import filled_queues
from broker.inspect.turns import WORKED, paced
from broker.inspect.views import QueueView
from broker.model.names import BUFFER_SUFFIX, MQTT_QUEUES, SITE_BUFFERS, buffer_name, claimant_name
from broker.model.settings import DEFAULT_VHOST, Overflow
from gateway.auth.users import StoredUsers
from gateway.links.manager import Links
from gateway.reload.snapshot import Outline, Part, Setting
from gateway.routes.model import Routes
from gateway.routes.units import counted, duration

_KEEPS: Final = "keeps its messages until `crossdock prune`"
_ON_REMOVAL: Final = {
    "queue": _KEEPS,
    "stream": _KEEPS,
    "buffer": _KEEPS,
    "exchange": "stays until `crossdock prune`",
    "listener": "its clients are disconnected",
    "user": "its connections end, and its stored MQTT sessions with their messages; the API's permissions for it go",
    "vhost": "its clients are disconnected",
}
_FIXED: Final = {"site": " with --rename-site", "store": "; a store that is left behind keeps its messages"}

Action = Literal["add", "change", "remove", "restart"]
_Key = tuple[str, str | None, str]


@dataclass(frozen=True, slots=True)
class Change:
    """One thing that a reload adds, changes, removes or restarts."""

    action: Action
    kind: str
    vhost: str | None
    name: str
    detail: str
    backlog: int | None  # the messages that wait in it now, if it can hold any

    def __str__(self) -> str:
        place = "" if self.vhost in (None, DEFAULT_VHOST) else f" in vhost {self.vhost}"
        return f"{self.action} {self.kind} {self.name}".rstrip() + place + (f": {self.detail}" if self.detail else "")


@dataclass(frozen=True, slots=True)
class Plan:
    """What a reload would do, or did."""

    changes: list[Change]
    warnings: list[str]
    errors: list[str]  # why a reload would be refused


async def plan(broker: Broker, links: Links, stored: StoredUsers, routes: Routes, old: Outline, new: Outline) -> Plan:
    """`old` is of `routes`, which are in force, with the same salt."""
    before, after = _by_key(old), _by_key(new)
    running = links.by_name

    def backlog_of(link: str) -> int | None:
        return sum(flow.report().backlog for flow in running[link]) if link in running else None

    heirs = {
        part.settings["was"].text: part.name for part in new.parts if part.kind == "link" and "was" in part.settings
    }
    gone = [part for key, part in before.items() if key not in after and part.kind == "link" and part.name not in heirs]
    changes: list[Change] = []
    warnings: list[str] = []
    async for key, part in paced((before | after).items(), WORKED):
        heir = heirs.get(part.name.removesuffix(BUFFER_SUFFIX) if part.kind == "buffer" else part.name)
        if heir is not None and part.kind in ("link", "buffer") and key not in after:
            if part.kind == "link":
                detail = f"{heir} takes its place, with all that it keeps"
                changes.append(Change("remove", "link", part.vhost, part.name, detail, backlog_of(part.name)))
            continue
        if (difference := _difference(before.get(key), after.get(key))) is None:
            continue
        queue = _view_of(broker, part)
        backlog = backlog_of(part.name) if part.kind == "link" else queue.messages if queue else None
        action, detail = difference
        if action == "remove" and part.kind == "vhost" and part.name in stored.vhosts:
            detail = "stays, as it was also made through the management API"
        changes.append(Change(action, part.kind, part.vhost, part.name, detail, backlog))
        if part.kind == "limits":
            warnings += await _losses_of_other_sites(broker, part)
        warnings += _warnings_for(broker, stored, before.get(key), after.get(key), backlog or 0, gone)
    errors = [
        f"`{change.kind}` changes ({change.detail}), which needs a restart{_FIXED[change.kind]}"
        for change in changes
        if change.kind in _FIXED
    ]
    if new.is_open and not routes.is_open:
        errors.append(
            "the file has neither `users` nor `auth`, which would open the site to anyone; that needs a restart"
        )
    return Plan(changes, warnings, errors + list(taken_names(broker, new)))


def taken_names(broker: Broker, new: Outline) -> Iterator[str]:
    """A name that is in use for something else cannot be taken over without losing what it holds."""
    for part in new.parts:
        is_place = part.kind in ("queue", "buffer", "stream")
        if not is_place or (found := views.queue_or_stream(broker, part.vhost or "", part.name)) is None:
            continue
        what = f"{part.kind} {part.name!r} in vhost {found.vhost!r}"
        if part.kind == "stream" and not found.stream:
            yield f"{what}: a queue has that name; delete or prune it first"
        elif part.kind != "stream" and found.stream:
            yield f"{what}: a stream has that name; delete or prune it first"
        elif not found.settings.durable or found.settings.exclusive:
            yield f"{what}: a client has a queue of that name which is not durable; delete it first"


def _by_key(whole: Outline) -> dict[_Key, Part]:
    return {(part.kind, part.vhost, part.name): part for part in whole.parts}


def _difference(old: Part | None, new: Part | None) -> tuple[Action, str] | None:
    if new is None:
        assert old is not None
        return "remove", _ON_REMOVAL.get(old.kind, "")
    if old is None:
        given = ((name, setting) for name, setting in new.settings.items() if not setting.is_default)
        return "add", ", ".join(name if setting.is_secret else f"{name}: {setting.text}" for name, setting in given)
    if edits := list(_edits(old.settings, new.settings)):
        return "change", ", ".join(edits + ["its clients are disconnected"] * (new.kind == "listener"))
    return None if old.connection == new.connection else ("restart", "the connection to its remote is made anew")


def _edits(old: Mapping[str, Setting], new: Mapping[str, Setting]) -> Iterator[str]:
    for name, setting in {**old, **new}.items():
        before, after = (each[name].text if name in each else "unset" for each in (old, new))
        is_mere_default = setting.is_default and (name not in old or name not in new)
        if before != after and not is_mere_default:
            yield f"{name} changes" if setting.is_secret else f"{name}: {before} -> {after}"


def _warnings_for(
    broker: Broker, stored: StoredUsers, old: Part | None, new: Part | None, backlog: int, gone_links: list[Part]
) -> Iterator[str]:
    """What a change would cost in messages, or take over, beyond what it says."""
    if new is not None:
        yield from _losses(broker, new)
        if old is None:
            yield from (
                _of_added_link(broker, new, gone_links) if new.kind == "link" else _takeovers(broker, stored, new)
            )
        elif new.kind == "link":
            yield from _of_changed_link(old, new, backlog)
    elif old is not None:
        yield from _of_removed_link(old, backlog) if old.kind == "link" else _expiry(broker, old)


def _view_of(broker: Broker, part: Part) -> QueueView | None:
    """The queue or stream that the part stands for, if it exists as that."""
    if part.kind == "stream":
        return views.stream(broker, part.vhost or "", part.name)
    return views.queue(broker, part.vhost or "", part.name) if part.kind in ("queue", "buffer") else None


def _takeovers(broker: Broker, stored: StoredUsers, part: Part) -> Iterator[str]:
    """What is new to the file may be in use already."""
    if part.kind == "user" and part.name in stored.users:
        yield f"user {part.name!r} replaces the one that was made through the management API"
    exchange = views.exchange(broker, part.vhost or "", part.name) if part.kind == "exchange" else None
    if exchange is not None and "type" in part.settings:
        now, then = exchange.settings.type.value, part.settings["type"].text
        if now != then:
            yield f"exchange {part.name!r} exists with the type `{now}`, and its bindings will match as `{then}`"


def _losses(broker: Broker, part: Part) -> Iterator[str]:
    """New limits hold for what waits already."""
    prefix, name = ("buffer.", buffer_name("", part.name)) if part.kind == "link" else ("", part.name)
    queue = views.queue(broker, part.vhost or "", name) if prefix else _view_of(broker, part)
    if queue is None or part.kind == "buffer":  # a buffer's limits are its link's
        return
    what = f"{'buffer' if prefix else part.kind} {name!r}"
    if _text(part, f"{prefix}overflow") in ("", Overflow.DROP_OLDEST.value):
        for key, held, unit in (("max_length", queue.ready, "messages"), ("max_bytes", queue.ready_bytes, "bytes")):
            if (limit := _text(part, prefix + key)).isdecimal() and held > int(limit):
                yield f"{what} holds {held} {unit}, more than its `{key}` of {limit}, so the oldest are dropped"
    if queue.stream and queue.ready and "max_age" in part.settings:
        yield f"{what} drops the messages that are older than its `max_age` of {part.settings['max_age'].text}"


async def _losses_of_other_sites(broker: Broker, limits: Part) -> list[str]:
    if not (limit := _text(limits, "buffer")).isdecimal():
        return []
    return [
        f"buffer {queue.name!r} holds {queue.ready_bytes} bytes, more than `limits.buffer`, so the oldest are dropped"
        for queue in await filled_queues(broker, (SITE_BUFFERS, MQTT_QUEUES), int(limit) + 1)
        if queue.settings.overflow is Overflow.DROP_OLDEST
    ]


def _expiry(broker: Broker, part: Part) -> Iterator[str]:
    """Of what leaves the file, and is said to keep its messages."""
    if (queue := _view_of(broker, part)) is None:
        return
    age_ms = queue.stream.settings.max_age_ms if queue.stream else queue.settings.ttl_ms
    if queue.ready and age_ms is not None:
        what = f"{part.kind} {part.name!r} leaves the file with {counted(queue.ready, 'message')}"
        is_kept = queue.settings.dead_letter_exchange is not None
        fate = "; a dead letter that no binding takes waits for one" if is_kept else ""
        yield f"{what}, and each still expires after {duration(age_ms)}{fate}"


def _of_added_link(broker: Broker, link: Part, gone_links: list[Part]) -> Iterator[str]:
    if not (stream := _text(link, "from.stream")):
        return
    start, is_local = _text(link, "from.start"), not _text(link, "from.remote")
    position = views.link_position(broker, _text(link, "from.vhost"), claimant_name("", link.name), stream)
    if is_local and position is not None:
        yield f"link {link.name!r} has read the stream {stream!r} before, and goes on at {position}"
        return
    for gone in () if start.isdecimal() else gone_links:
        if _text(gone, "from.stream") == stream and is_local == (not _text(gone, "from.remote")):
            yield (
                f"link {link.name!r} does not take over the position of {gone.name!r} in the stream {stream!r}, "
                "so it may skip or repeat messages; `start` can say where it begins"
            )


def _of_changed_link(old: Part, new: Part, backlog: int) -> Iterator[str]:
    """Where the link would leave messages behind, skip them or repeat them. What it keeps goes by its name."""

    def differs(*keys: str) -> bool:
        return any(_text(old, key) != _text(new, key) for key in keys)

    leaves_address = old.address and old.collects and (old.address != new.address or not new.collects)
    if differs("from.remote", "from.vhost") or leaves_address:
        yield from _left_at_remote(old)
    elif _text(new, "from.stream") and differs("from.start") and not differs("from.stream"):
        yield f"link {new.name!r} keeps its position if it has one; `start` counts only under a new name"
    if backlog and differs("to.remote", "remote") and not _text(old, "to.partition_by"):
        yield f"link {new.name!r} changes its remote, so what is in flight may arrive twice; let it drain first"
    bounds = ("buffer.max_length", "buffer.max_bytes", "buffer.overflow")
    is_pulled = _text(new, "direction") in ("pull", "both")
    is_buffered_there = is_pulled or (_text(new, "from.remote") and not new.is_spooled)
    drops = _text(new, "buffer.overflow") in ("", Overflow.DROP_OLDEST.value)
    if backlog and is_buffered_there and drops and differs(*bounds):
        yield f"link {new.name!r} has a backlog, and its buffer at the remote drops the oldest past its new bounds"


def _of_removed_link(link: Part, backlog: int) -> Iterator[str]:
    has_buffer = "from.exchange" in link.settings or "exchange" in link.settings
    if backlog and has_buffer:
        yield f"link {link.name!r} leaves {counted(backlog, 'message')} in its buffer, which no other link takes over"
    yield from _left_at_remote(link)


def _left_at_remote(link: Part) -> Iterator[str]:
    if link.collects:
        yield (
            f"what link {link.name!r} made at the remote {_text(link, 'from.remote')!r} stays there with its "
            "messages, and may go on collecting"
        )


def _text(part: Part, key: str) -> str:
    return part.settings[key].text if key in part.settings else ""
