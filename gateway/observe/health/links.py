"""A link's status, with what lies at its two ends."""

from dataclasses import dataclass, fields

from broker.api import Broker
from broker.model.names import PARKED_SUFFIX
from gateway.links.manager import Links
from gateway.links.plan import merged
from gateway.links.status import LinkStatus
from gateway.routes.model import Destination, Direction, Source


@dataclass(frozen=True, slots=True)
class End:
    remote: str | None
    kind: str  # local, or the remote's protocol
    address: str | None
    site: str | None  # None for another kind of broker, and for a site that has not been reached yet
    text: str


@dataclass(frozen=True, slots=True)
class LinkView(LinkStatus):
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
    from_: End
    to: End


def link_view(broker: Broker, links: Links, name: str) -> LinkView:
    """Raises KeyError."""
    flows, now = links.by_name[name], broker.clock.now()
    status, shovel = merged(name, [flow.status() for flow in flows]), flows[0].shovel
    outbound = [flow.shovel for flow in flows if flow.shovel.source.remote is None]
    asked_for = [flow.shovel for flow in flows if not (flow.shovel.federating and flow.shovel.federating.only_replies)]
    if shovel.federating is not None:
        shovel = next((each for each in asked_for if each in outbound), asked_for[0])
    direction = {
        (False, False): "local",
        (False, True): Direction.PUSH.value,
        (True, False): Direction.PULL.value,
        (True, True): "relay",
    }[shovel.source.remote is not None, shovel.destination.remote is not None]
    windows = [flow.link_state.dedup for flow in flows if flow.link_state.dedup is not None]
    failing = [seconds for flow in flows if (seconds := flow.causes.failing_seconds()) is not None]
    counters = flows[0].link_state.counters
    unheard = counters.still_unheard()
    return LinkView(
        **{field.name: getattr(status, field.name) for field in fields(status)},
        rate=round(sum(flow.meter.per_second(now) for flow in flows), 2),
        failing_seconds=round(max(failing), 3) if failing else None,
        source_dropped=status.dropped - sum(flow.link_state.counters.dropped for flow in flows),
        overflowed=sum(flow.overflowed() for flow in flows),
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


def _end(broker: Broker, links: Links, end: Source | Destination) -> End:
    if (remote := end.remote) is None:
        return End(None, "local", None, broker.site, _describe(end))
    peer = links.peer_name(remote.name)
    return End(remote.name, remote.kind, remote.urls[0].address, peer or None, _describe(end))


def _describe(end: Source | Destination) -> str:
    """A webhook's path is left out, as it may hold a token."""
    if end.remote is not None and end.remote.kind == "http":
        return "webhook"
    if isinstance(end, Destination) and end.partition is not None:
        return f"partitions by {end.partition.by}"
    if end.stream is not None:
        return f"stream {end.stream}"
    if end.queue is not None:
        return f"queue {end.queue}"
    if isinstance(end, Source):
        address, keys = end.destination, ", ".join(pattern.text for pattern in end.patterns)
    else:
        address = None if end.address is None else end.address.text
        keys = "" if end.template.text == "{key}" else end.template.text
    if address is not None:
        return f"destination {address}"
    if end.exchange == "amq.topic":
        return f"topics {keys}".rstrip()
    place = f"exchange {end.exchange}" if end.exchange else "the default exchange"
    return f"{place} ({keys})" if keys else place
