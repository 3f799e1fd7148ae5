"""All that is known of a site's condition at one moment."""

import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

from broker.api import Broker, DedupWindow
from broker.inspect import views
from broker.model.settings import QueueSettings
from broker.model.stream_settings import ReaderInfo
from broker.store import Store
from broker.store.encryption.store import EncryptedStore
from gateway.links.manager import Links
from gateway.links.peer_status import SiteStatus
from gateway.listeners.sockets import certificate_expiry, describe
from gateway.observe.health.links import LinkView, link_view
from gateway.parking.queues import DEAD_LETTER, Holding, holding_queues
from gateway.routes.applied import AppliedRoutes, RouteFile
from gateway.routes.model import Routes


@dataclass(frozen=True, slots=True)
class Room:
    """Publishers wait while messages take more than their limit, or the disk has less than its floor."""

    blocked: str | None
    links_blocked: str | None
    held_back: dict[str, str]  # while others go on: the places whose publishers wait, each with why
    memory_bytes: int
    memory_limit_bytes: int
    message_bytes: int
    message_limit_bytes: int
    disk_free_bytes: int | None
    disk_floor_bytes: int


@dataclass(frozen=True, slots=True)
class Totals:
    connections: int
    connection_limit: int | None
    queues: int
    consumers: int
    ready: int
    unacked: int


@dataclass(frozen=True, slots=True)
class StreamView:
    name: str
    vhost: str
    messages: int
    bytes: int
    first: int
    last: int
    readers: list[ReaderInfo]


@dataclass(frozen=True, slots=True)
class Certificate:
    listener: str
    expires_at: float  # in seconds since 1970


@dataclass(frozen=True, slots=True)
class Overview:
    site: str
    version: str
    uptime_seconds: float
    links: list[LinkView]
    sites: list[SiteStatus]
    flow: Room
    store: dict[str, Any]
    totals: Totals
    drops: dict[str, int]
    route_file: RouteFile
    streams: list[StreamView]
    dead_letters: list[Holding]
    certificates: list[Certificate]


class Window(NamedTuple):
    """A dedup window."""

    kind: str  # link, exchange, queue or stream
    vhost: str
    name: str
    held_seconds: float
    window_seconds: float
    is_cut_short: bool


def overview(broker: Broker, store: Store, links: Links, applied: AppliedRoutes) -> Overview:
    standing, counted = store.standing(), views.totals(broker)
    encrypted = isinstance(store, EncryptedStore)
    return Overview(
        site=broker.site,
        version=_version(),
        uptime_seconds=(broker.clock.now() - broker.started_at) / 1000,
        links=[link_view(broker, links, name) for name in links.by_name],
        sites=links.sites(),
        flow=_room(broker, store),
        store=asdict(standing) | {"replicated": standing.is_replicated, "encrypted": encrypted, "role": "active"},
        totals=Totals(
            counted.connections,
            broker.limits.connections,
            counted.queues,
            counted.consumers,
            counted.ready,
            counted.unacknowledged,
        ),
        drops=dict(broker.drops.by_cause.most_common()),
        route_file=applied.file,
        streams=_streams(broker),
        dead_letters=_dead_letters(broker),
        certificates=_certificates(applied.routes),
    )


def dedup_windows(broker: Broker, seen: Overview) -> Iterator[Window]:
    def described(kind: str, vhost: str, name: str, window: DedupWindow) -> Window:
        return Window(kind, vhost, name, window.held_ms() / 1000, window.settings.window_ms / 1000, window.is_cut_short)

    for link in seen.links:
        if link.dedup_window_seconds is not None:
            held = link.dedup_held_seconds or 0
            yield Window("link", link.vhost, link.name, held, link.dedup_window_seconds, link.dedup_is_cut_short)
    for vhost in broker.vhosts.values():
        for kind, owners in (("exchange", vhost.exchanges), ("queue", vhost.queues), ("stream", vhost.streams)):
            for name, owner in owners.items():
                if owner.dedup is not None:
                    yield described(kind, vhost.name, name, owner.dedup)


def _room(broker: Broker, store: Store) -> Room:
    flow, limits = broker.backpressure, broker.limits
    return Room(
        blocked=flow.blocked or None,
        links_blocked=flow.links_blocked or None,
        held_back=flow.held_back,
        memory_bytes=_resident_bytes(),
        memory_limit_bytes=limits.memory,
        message_bytes=flow.resident + store.memory_bytes(),
        message_limit_bytes=flow.message_room,
        disk_free_bytes=store.free_bytes(),
        disk_floor_bytes=limits.disk_free,
    )


def _streams(broker: Broker) -> list[StreamView]:
    return [
        StreamView(info.name, vhost.name, info.messages, info.bytes, info.first, info.last, info.readers)
        for vhost in broker.vhosts.values()
        for info in (stream.info() for stream in vhost.streams.values())
    ]


def _dead_letters(broker: Broker) -> list[Holding]:
    """A queue with a consumer is being seen to, and one whose messages move on by themselves is a step of a retry."""
    return [
        held
        for held in holding_queues(broker)
        if held.kind == DEAD_LETTER and held.messages and not held.consumers
        if not _passes_on(broker.vhosts[held.vhost].queues[held.queue].settings)
    ]


def _passes_on(settings: QueueSettings) -> bool:
    return settings.ttl_ms is not None and settings.dead_letter_exchange is not None


def _certificates(routes: Routes) -> list[Certificate]:
    ends = {describe(listener): certificate_expiry(listener) for listener in routes.listeners}
    return [Certificate(name, until.timestamp()) for name, until in ends.items() if until]


def _resident_bytes() -> int:
    """Where the system does not tell, the most that it has been."""
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@cache
def _version() -> str:
    try:
        return version("crossdock")
    except PackageNotFoundError:
        return "unknown"
