"""What another route file would change on the running site, which backlogs that touches, and what stands in its way."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final, Literal

from broker.api import Broker
from broker.inspect import views
from broker.model.names import BUFFER_SUFFIX
from broker.model.settings import DEFAULT_VHOST
from gateway.auth.stored_users import StoredUsers
from gateway.links.manager import Links
from gateway.reload.risks import view_of, warnings_for
from gateway.reload.snapshot import Outline, Part, Setting
from gateway.routes.model import Routes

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


def plan(broker: Broker, links: Links, stored: StoredUsers, routes: Routes, old: Outline, new: Outline) -> Plan:
    """`old` is of `routes`, which are in force, with the same salt."""
    before, after = _by_key(old), _by_key(new)
    backlogs = {status.name: status.backlog for status in links.statuses()}
    heirs = {
        part.settings["was"].text: part.name for part in new.parts if part.kind == "link" and "was" in part.settings
    }
    gone = [part for key, part in before.items() if key not in after and part.kind == "link" and part.name not in heirs]
    changes: list[Change] = []
    warnings: list[str] = []
    for key, part in (before | after).items():
        heir = heirs.get(part.name.removesuffix(BUFFER_SUFFIX) if part.kind == "buffer" else part.name)
        if heir is not None and part.kind in ("link", "buffer") and key not in after:
            if part.kind == "link":
                detail = f"{heir} takes its place, with all that it keeps"
                changes.append(Change("remove", "link", part.vhost, part.name, detail, backlogs.get(part.name)))
            continue
        if (difference := _difference(before.get(key), after.get(key))) is None:
            continue
        backlog = backlogs.get(part.name) if part.kind == "link" else _depth(broker, part)
        action, detail = difference
        if action == "remove" and part.kind == "vhost" and part.name in stored.vhosts:
            detail = "stays, as it was also made through the management API"
        changes.append(Change(action, part.kind, part.vhost, part.name, detail, backlog))
        warnings += warnings_for(broker, stored, before.get(key), after.get(key), backlog or 0, gone)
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
        found = views.queue_or_stream(broker, part.vhost or "", part.name)
        if found is None or part.kind not in ("queue", "buffer", "stream"):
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


def _depth(broker: Broker, part: Part) -> int | None:
    queue = view_of(broker, part)
    return None if queue is None else queue.messages
