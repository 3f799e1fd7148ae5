"""A route file as a flat list of named parts, which can be sent and compared without giving a secret away."""

import dataclasses
import hmac
import os
from collections.abc import Container, Iterator, Mapping
from datetime import UTC, datetime
from enum import Enum
from pathlib import Path
from typing import Any, Final

from msgspec import NODEFAULT, Struct, structs

from adapters.kinds import kind_of
from adapters.link.keys import Options
from adapters.link.specs import Remote, RemoteUrl
from broker.model.settings import Binding, Overflow, Rate
from broker.model.stream_settings import Start, StartAt
from gateway.links.factory import buffer_of, buffer_vhost
from gateway.links.plan import LinkPlan, remotes_of
from gateway.routes.model import Federation, Partition, Pattern, Routes, Shovel, ShovelSource, Template, VhostRoutes
from gateway.routes.units import duration

# The model's names that differ from the route file's. An empty one is a level that the file does not have.
_FILE_NAMES: Final = {
    "source": "from",
    "destination": "to",
    "patterns": "pattern",
    "template": "key",
    "hashes": "password_hash",
    "grants": "",
    "options": "",
    "urls": "url",
    "dead_letter_exchange": "dead_letter.exchange",
    "dead_letter_key": "dead_letter.key",
    "discard_new": "overflow",
    "kind": "type",
    "publish_rate": "rate.publish",
    "delivery_rate": "rate.deliver",
}
_IMPLIED: Final = frozenset({"name", "keep_all", "protocol", "share"})

_Key = tuple[str, str, str]  # of a part: its kind, vhost and name


class Setting(Struct, array_like=True, frozen=True):
    """One value of a part, as text."""

    text: str  # of a secret, a salted digest
    is_secret: bool = False
    is_default: bool = False


class Part(Struct, frozen=True):
    """One named thing in a route file, such as a queue, a user or a link."""

    kind: str
    name: str
    vhost: str | None = None
    settings: dict[str, Setting] = {}
    connection: str = ""  # of a link: a digest of all that makes its remotes' connections
    # Of a shovel's source at a remote:
    is_spooled: bool = False
    collects: bool = False  # it makes something there that gathers messages
    address: str = ""  # a digest of its address, if it has one


class Outline(Struct, frozen=True):
    """All the parts of a route file."""

    salt: str
    is_open: bool
    parts: list[Part]


def outline(routes: Routes, folder: Path, salt: str) -> Outline:
    """Paths are taken from `folder`, so that a copy of the file in another place compares equal."""
    return Outline(salt, routes.is_open, list(_Outliner(folder, salt, routes).parts()))


def differences(old: Routes, new: Routes, folder: Path, salt: str) -> tuple[Outline, Outline]:
    """The outlines of two files, without those links and queues that are the same in both."""
    before, after = _Outliner(folder, salt, old), _Outliner(folder, salt, new)
    lasting = before.link_plan.lasting_remotes(after.link_plan)
    same: set[_Key] = set()
    for vhost in old.vhosts.keys() & new.vhosts:
        was, now = old.vhosts[vhost], new.vhosts[vhost]
        same |= {("queue", vhost, name) for name, queue in now.queues.items() if queue == was.queues.get(name)}
        former = _links_of(was)
        for name, link in _links_of(now).items():
            remotes = remotes_of(after.link_plan.by_name[name][0])
            is_equal = link == former.get(name) and link.was is None and former[name].was is None
            if is_equal and all(remote.name in lasting for remote in remotes):
                same.add(("link", vhost, name))
    return Outline(salt, old.is_open, list(before.parts(same))), Outline(salt, new.is_open, list(after.parts(same)))


def files_named(routes: Routes) -> Iterator[Path]:
    """Certificates and keys."""
    pending: list[object] = [routes.listeners, routes.auth, routes.remotes]
    while pending:
        value = pending.pop()
        if isinstance(value, Path):
            yield value
        elif isinstance(value, tuple | Mapping):
            pending += value.values() if isinstance(value, Mapping) else value
        else:
            pending += (member for _, member, _, _ in _members(value))


class _Outliner:
    def __init__(self, folder: Path, salt: str, routes: Routes) -> None:
        self._folder = Path(os.path.abspath(folder))
        self._salt = salt.encode()
        self._routes = routes
        self.link_plan = LinkPlan(routes)
        self._connections: dict[tuple[str, ...], str] = {}  # digests, by the names of the remotes

    def parts(self, left_out: Container[_Key] = ()) -> Iterator[Part]:
        """A link that is left out takes its buffer with it."""
        routes, link_plan = self._routes, self.link_plan
        buffers: dict[tuple[str, str], None] = {}
        yield Part("site", "", None, {"name": Setting(routes.site)})
        key = Setting(self._digest(routes.encryption), is_secret=True)
        yield Part("store", "", None, dict(self._flatten(routes.store or "memory", "url")) | {"encrypt": key})
        yield self._part("limits", "", None, routes.limits)
        yield self._part("auth", "", None, routes.auth)
        for listener in routes.listeners:
            settings = self._part("", "", None, listener).settings
            del settings["host"], settings["port"]
            yield Part("listener", f"{listener.protocol.value} on {listener.address}", None, settings)
        yield from (self._part("user", name, None, user) for name, user in routes.users.items())
        yield from (self._part("remote", name, None, remote) for name, remote in routes.remotes.items())
        for vhost, declared in routes.vhosts.items():
            yield Part("vhost", vhost)
            yield from (self._part("exchange", name, vhost, each) for name, each in declared.exchanges.items())
            for name, queue in declared.queues.items():
                if ("queue", vhost, name) not in left_out:
                    yield self._part("queue", name, vhost, queue)
            yield from (self._part("stream", name, vhost, each) for name, each in declared.streams.items())
            yield from (Part("binding", _describe(binding), vhost) for binding in declared.bindings)
            for name, link in _links_of(declared).items():
                if ("link", vhost, name) in left_out:
                    continue
                part = self._part("link", name, vhost, link)
                del part.settings["vhost"]
                part = self._with_source(part, link.source) if isinstance(link, Shovel) else part
                flows = link_plan.by_name[name]
                yield structs.replace(part, connection=self._connection(flows[0]))
                buffers |= {(buffer, buffer_vhost(flow)): None for flow in flows if (buffer := buffer_of(flow))}
        yield from (Part("buffer", name, vhost) for name, vhost in buffers)

    def _connection(self, shovel: Shovel) -> str:
        names = tuple(remote.name for remote in remotes_of(shovel))
        if names not in self._connections:
            self._connections[names] = self._digest(tuple(map(self.link_plan.connection, names)))
        return self._connections[names]

    def _with_source(self, part: Part, source: ShovelSource) -> Part:
        if source.remote is None:
            return part
        collects = kind_of(source.remote).collects(source)
        address = self._digest(source.address.text) if source.address else ""
        return structs.replace(part, is_spooled=source.is_spooled, collects=collects, address=address)

    def _part(self, kind: str, name: str, vhost: str | None, value: object) -> Part:
        settings: dict[str, Setting] = {}
        for path, setting in self._flatten(value, ""):
            settings.setdefault(path, setting)  # a user's `vhosts` come before those of its grants
        return Part(kind, name, vhost, settings)

    def _flatten(self, value: object, path: str, is_default: bool = False) -> Iterator[tuple[str, Setting]]:
        if isinstance(value, Partition):
            yield f"{path}_by", Setting(value.by)
            yield "to.remote", Setting(self._text(frozenset(value.buffers)))
        elif isinstance(value, Start):
            yield path, Setting(_start_text(value), False, is_default)
        elif isinstance(value, Remote) and path:
            yield path, Setting(value.name)
        elif isinstance(value, tuple) and value and _has_members(value[0]):
            for index, item in enumerate(value):
                yield from self._flatten(item, f"{path}.{index + 1}" if len(value) > 1 else path)
        elif isinstance(value, Options):  # a kind's own keys, which have the file's names
            for name, member, default, is_secret in _members(value):
                text = self._digest(member) if is_secret else self._text(member)
                if is_secret or member not in (None, ""):
                    yield f"{path}.{name}".lstrip("."), Setting(text, is_secret, member == default)
        elif _has_members(value):
            for name, member, default, is_secret in _members(value):
                if isinstance(value, RemoteUrl) and name == "is_secure":
                    continue  # its scheme says so
                if name not in _IMPLIED or (path and name == "name"):
                    below = ".".join(filter(None, (path, _FILE_NAMES.get(name, name).removesuffix("_ms"))))
                    below = below.replace("buffer.ttl", "buffer.max_age")
                    is_usual = is_default or member == default
                    # A section that comes or goes must show even if it holds only defaults.
                    if member is None and _has_members(default):
                        yield below, Setting("off")
                    elif (
                        _has_members(member)
                        and not isinstance(member, Remote | Partition)
                        and (default is None or name in ("dedup", "keep_delivered"))
                    ):
                        yield below or name, Setting("on", is_default=default is not None)
                    if is_secret:
                        yield below, Setting(self._digest(member), True, is_usual or not member)
                    elif name == "discard_new":
                        overflow = Overflow.REJECT if member else Overflow.DROP_OLDEST
                        yield below, Setting(overflow.value, False, is_usual)
                    elif name.endswith("_ms") and isinstance(member, int):
                        yield below, Setting(duration(member), False, is_usual)
                    else:
                        yield from self._flatten(member, below, is_usual)
        elif path and value is not None:
            yield path, Setting(self._text(value), False, is_default or value == ())

    def _text(self, value: object) -> str:
        match value:
            case Pattern() | Template():
                return value.text
            case Rate():
                return f"{value.per_second:g}{' bytes' * value.counts_bytes}/s"
            case Enum():
                return str(value.value)
            case bool():
                return str(value).lower()
            case float():
                return duration(round(value * 1000))
            case bytes():
                return value.decode(errors="backslashreplace")
            case Path():
                return str(value.relative_to(self._folder) if value.is_relative_to(self._folder) else value)
            case tuple():
                return f"[{', '.join(map(self._text, value))}]"
            case Mapping():
                return f"{{{', '.join(sorted(f'{key}: {self._text(item)}' for key, item in value.items()))}}}"
            case frozenset():
                return f"[{', '.join(sorted(map(self._text, value)))}]"
        return str(value)

    def _digest(self, value: object) -> str:
        return hmac.digest(self._salt, ascii(self._whole(value)).encode(), "sha256")[:16].hex()

    def _whole(self, value: object) -> object:
        """With the secrets that `repr` leaves out."""
        if isinstance(value, tuple):
            return list(map(self._whole, value))
        if isinstance(value, Mapping):
            return sorted((key, self._whole(item)) for key, item in value.items())
        members = [self._whole(member) for _, member, _, _ in _members(value)]
        return members or (repr(value) if isinstance(value, bytes | float) else self._text(value))


def _links_of(vhost: VhostRoutes) -> dict[str, Shovel | Federation]:
    return {**vhost.shovels, **vhost.federation}


def _start_text(start: Start) -> str:
    if start.at is StartAt.TIME:
        return datetime.fromtimestamp(start.value_ms / 1000, UTC).isoformat().replace("+00:00", "Z")
    if start.at is StartAt.AGO:
        return duration(start.value)
    return str(start.value) if start.at is StartAt.SEQUENCE else start.at.value


def _has_members(value: object) -> bool:
    is_record = dataclasses.is_dataclass(value) or isinstance(value, Struct)
    return is_record and not isinstance(value, Pattern | Template | Rate)


def _members(value: Any) -> Iterator[tuple[str, object, object, bool]]:
    """Each name, value and default, and whether it is a secret: the model keeps those out of `repr`."""
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            make = field.default_factory
            default = field.default if make is dataclasses.MISSING else make()
            yield field.name, getattr(value, field.name), default, not field.repr
    elif isinstance(value, Struct):
        names, defaults = value.__struct_fields__, value.__struct_defaults__
        for name, usual in zip(names, (NODEFAULT,) * (len(names) - len(defaults)) + defaults, strict=True):
            yield name, getattr(value, name), usual, False


def _describe(binding: Binding) -> str:
    options = [binding.key.decode(errors="backslashreplace")] if binding.key else []
    options += (f"{name}={value}" for name, value in sorted(binding.arguments.items()))
    target = f"exchange {binding.destination}" if binding.to_exchange else binding.destination
    return f"{binding.source} -> {target}" + (f" ({', '.join(options)})" if options else "")
