"""All that is known of a site's condition at one moment."""

import resource
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, Final, NamedTuple

from adapters.kinds import kind_of
from adapters.link.descriptor import Routing
from broker.api import Broker
from broker.inspect import views
from broker.inspect.queue_scans import DEAD_LETTER, Holding
from broker.inspect.turns import VIEWED, WORKED, gathered
from broker.model.names import PARKED_SUFFIX
from broker.model.stream_settings import ReaderInfo
from broker.store import Store
from gateway.links.manager import Links
from gateway.links.runner import Link
from gateway.links.status import LinkStatus, SiteStatus, merged
from gateway.listeners.sockets import certificate_expiry, describe
from gateway.routes.model import AppliedRoutes, Direction, RouteFileStatus, Routes, ShovelDestination, ShovelSource

_STATUS_FIELDS: Final = [field.name for field in fields(LinkStatus)]


@dataclass(frozen=True, slots=True)
class EndView:
    """A link's source or destination, as the status shows it."""

    remote: str | None
    kind: str  # local, or the remote's protocol
    kind_label: str  # the same as people write it
    address: str | None
    site: str | None  # None for another kind of broker, and for a site that has not been reached yet
    text: str


@dataclass(frozen=True, slots=True)
class LinkView(LinkStatus):
    """A link's status, with what lies at its two ends."""

    rate: float
    failing_seconds: float | None
    source_dropped: int  # the part of `dropped` that is due to the limits of its buffer or its source queue
    overflowed: int  # the part of that since the link last kept up
    unheard: int  # the latest messages in a row that were dropped since nobody listened
    unheard_seconds: float
    was_heard: bool  # ever, at its present destination
    dedup_window_seconds: float | None
    dedup_is_cut_short: bool
    kind: str
    vhost: str
    direction: str
    parking: str
    from_: EndView
    to: EndView


def link_view(broker: Broker, links: Links, name: str, runners: list[Link]) -> LinkView:
    now = broker.clock.now()
    status, shovel = merged(name, [each.status() for each in runners]), runners[0].shovel
    outbound = [each.shovel for each in runners if each.shovel.source.remote is None]
    asked_for = [
        each.shovel for each in runners if not (each.shovel.federating and each.shovel.federating.only_replies)
    ]
    if shovel.federating is not None:
        shovel = next((each for each in asked_for if each in outbound), asked_for[0])
    direction = {
        (False, False): "local",
        (False, True): Direction.PUSH.value,
        (True, False): Direction.PULL.value,
        (True, True): "relay",
    }[shovel.source.remote is not None, shovel.destination.remote is not None]
    windows = [each.link_state.dedup for each in runners if each.link_state.dedup is not None]
    failing = [seconds for each in runners if (seconds := each.error_log.failing_seconds()) is not None]
    counters = runners[0].link_state.counters
    unheard = counters.still_unheard()
    return LinkView(
        **{field: getattr(status, field) for field in _STATUS_FIELDS},
        rate=round(sum(each.meter.per_second(now) for each in runners), 2),
        failing_seconds=round(max(failing), 3) if failing else None,
        source_dropped=status.dropped - sum(each.link_state.counters.dropped for each in runners),
        overflowed=sum(each.overflowed() for each in runners),
        unheard=unheard,
        unheard_seconds=(now - counters.unheard_since) / 1000 if unheard else 0,
        was_heard=counters.moved > counters.moved_elsewhere,
        dedup_window_seconds=windows[0].settings.window_ms / 1000 if windows else None,
        dedup_is_cut_short=any(window.is_cut_short for window in windows),
        kind="shovel" if shovel.federating is None else "federation",
        vhost=shovel.vhost,
        direction=Direction.BOTH.value if shovel.federating is not None and len(asked_for) > 1 else direction,
        parking=name + PARKED_SUFFIX,
        from_=_end(broker, links, shovel.source),
        to=_end(broker, links, shovel.destination),
    )


def _end(broker: Broker, links: Links, end: ShovelSource | ShovelDestination) -> EndView:
    if (remote := end.remote) is None:
        return EndView(None, "local", "local", None, broker.site, _describe(end))
    peer, kind = links.peer_name(remote.name), kind_of(remote)
    return EndView(remote.name, kind.name, kind.label, remote.urls[0].address, peer or None, _describe(end))


def _describe(end: ShovelSource | ShovelDestination) -> str:
    """An address that is a URL's path is left out, as it may hold a token."""
    if end.remote is not None and (kind := kind_of(end.remote)).routing is Routing.ADDRESSES:
        address = end.address
        return f"{address.key} {address.text}" if address and not address.is_path else kind.nameless_end
    if isinstance(end, ShovelDestination) and end.partition is not None:
        return f"partitions by {end.partition.by}"
    if end.stream is not None:
        return f"stream {end.stream}"
    if end.queue is not None:
        return f"queue {end.queue}"
    if isinstance(end, ShovelSource):
        keys = ", ".join(pattern.text for pattern in end.patterns)
    else:
        keys = "" if end.template.text == "{key}" else end.template.text
    if end.exchange == "amq.topic":
        return f"topics {keys}".rstrip()
    place = f"exchange {end.exchange}" if end.exchange else "the default exchange"
    return f"{place} ({keys})" if keys else place


@dataclass(frozen=True, slots=True)
class Capacity:
    """The site's memory and disk, against their limits.

    Publishers wait while messages take more than their limit, or the disk has less than its floor.
    """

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
class SiteTotals:
    """Counts over all vhosts."""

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
    """The fields of `GET /v1/status`, apart from its problems."""

    site: str
    version: str
    uptime_seconds: float
    links: list[LinkView]
    sites: list[SiteStatus]
    flow: Capacity
    store: dict[str, Any]
    totals: SiteTotals
    drops: dict[str, int]
    route_file: RouteFileStatus
    streams: list[StreamView]
    dead_letters: list[Holding]
    certificates: list[Certificate]


class DedupView(NamedTuple):
    """A dedup window: how far back its ids reach, and how far they should."""

    kind: str  # link, exchange, queue or stream
    vhost: str
    name: str
    held_seconds: float
    window_seconds: float
    is_cut_short: bool


async def overview(broker: Broker, store: Store, links: Links, applied: AppliedRoutes, held: list[Holding]) -> Overview:
    link_views = await gathered((link_view(broker, links, *link) for link in links.by_name.items()), WORKED)
    totals = await views.totals(broker)
    dead_letters = await gathered((each if _awaits_operator(broker, each) else None for each in held), VIEWED)
    status = store.status()
    return Overview(
        site=broker.site,
        version=_version(),
        uptime_seconds=(broker.clock.now() - broker.started_at) / 1000,
        links=link_views,
        sites=links.sites(),
        flow=_capacity(broker, store),
        store=asdict(status) | {"replicated": status.is_replicated, "role": "active"},
        totals=site_totals(broker, totals),
        drops=dict(broker.drops.by_cause.most_common()),
        route_file=applied.file,
        streams=_streams(broker),
        dead_letters=dead_letters,
        certificates=_certificates(applied.routes),
    )


def site_totals(broker: Broker, counted: views.Totals) -> SiteTotals:
    limit = broker.limits.connections
    return SiteTotals(
        counted.connections, limit, counted.queues, counted.consumers, counted.ready, counted.unacknowledged
    )


async def dedup_windows(broker: Broker, seen: Overview) -> list[DedupView]:
    of_links = [
        DedupView("link", link.vhost, link.name, link.dedup_held_seconds or 0, window, link.dedup_is_cut_short)
        for link in seen.links
        if (window := link.dedup_window_seconds) is not None
    ]
    others = (
        DedupView(kind, vhost, name, ids.held_ms() / 1000, ids.settings.window_ms / 1000, ids.is_cut_short)
        for kind, vhost, name, ids in await views.dedup_windows(broker)
    )
    return of_links + await gathered(others, VIEWED)


def _capacity(broker: Broker, store: Store) -> Capacity:
    flow, limits = broker.backpressure, broker.limits
    return Capacity(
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
        StreamView(info.name, view.vhost, info.messages, info.bytes, info.first, info.last, info.readers)
        for view in views.streams_as_queues(broker)
        if (info := view.stream) is not None
    ]


def _awaits_operator(broker: Broker, held: Holding) -> bool:
    """Of dead letters. A queue with a consumer is being seen to, and one that passes them on is a step of a retry."""
    if held.kind != DEAD_LETTER or not held.messages or held.consumers:
        return False
    queue = views.queue(broker, held.vhost, held.queue)
    return queue is not None and (queue.settings.ttl_ms is None or queue.settings.dead_letter_exchange is None)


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
    from importlib.metadata import PackageNotFoundError, version  # it brings `email` and `zipfile` along

    try:
        return version("crossdock")
    except PackageNotFoundError:
        return "unknown"
