"""A federation entry as the runner sees it: one flow for each direction, and one status for them all."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Final

from adapters.link.local.federated import reply_link
from broker.model.settings import Federating
from gateway.links.status import LinkStatus, State
from gateway.routes.model import Destination, Direction, Federation, Shovel, Source, Unroutable

# Replies keep their own exchange. This one is on every site, and so can lend its name to their flow.
_REPLY_EXCHANGE: Final = "amq.direct"
_WORST_FIRST: Final = (State.PAUSED, State.RETRYING, State.STALLED, State.STARTING, State.RUNNING)


def flows(federation: Federation) -> Iterator[Shovel]:
    """A request needs a way back for its reply. Another kind of broker can take replies, but cannot send them."""
    directions = {True: federation.direction is not Direction.PULL, False: federation.direction is not Direction.PUSH}
    patterns = tuple(pattern.binding_key for pattern in federation.patterns)
    for is_outbound, is_asked_for in directions.items():
        if is_asked_for:
            yield _flow(federation, is_outbound, Federating(patterns, federation.max_hops))
        if federation.remote.kind != "crossdock" and not is_outbound:
            continue
        if federation.queue is None and not is_asked_for:
            yield _flow(federation, is_outbound, Federating(only_replies=True))
        elif federation.queue is not None and directions[not is_outbound]:
            name = reply_link(federation.name)
            replies = replace(federation, name=name, queue=None, exchange=_REPLY_EXCHANGE, remote_name=_REPLY_EXCHANGE)
            yield _flow(replies, is_outbound, Federating(only_replies=True))


def _flow(federation: Federation, is_outbound: bool, terms: Federating) -> Shovel:
    remote, is_queue, name = federation.remote, federation.queue is not None, federation.remote_name
    here = Source(None, federation.vhost, federation.queue, federation.exchange)
    there = Source(remote, remote.urls[0].vhost, name if is_queue else None, None if is_queue else name)
    source, to = (here, there) if is_outbound else (there, here)
    return Shovel(
        name=federation.name,
        vhost=federation.vhost,
        source=replace(source, patterns=federation.patterns),
        # Unroutable here means that a binding went while the message was on its way.
        destination=Destination(to.remote, to.vhost, to.queue, to.exchange, unroutable=Unroutable.DROP),
        retry=federation.retry,
        dedup=None if terms.only_replies else federation.dedup,
        buffer=federation.buffer,
        window=federation.window,
        paused=federation.paused,
        rate=federation.rate,
        federating=terms,
        was=federation.was,
    )


def merged(name: str, statuses: Sequence[LinkStatus]) -> LinkStatus:
    tries = [status.next_try_seconds for status in statuses if status.next_try_seconds is not None]
    held = [status.dedup_held_seconds for status in statuses if status.dedup_held_seconds is not None]
    return LinkStatus(
        name=name,
        state=min((status.state for status in statuses), key=_WORST_FIRST.index),
        backlog=sum(status.backlog for status in statuses),
        oldest_seconds=max(status.oldest_seconds for status in statuses),
        moved=sum(status.moved for status in statuses),
        duplicates=sum(status.duplicates for status in statuses),
        parked=sum(status.parked for status in statuses),
        error=next((status.error for status in statuses if status.error), None),
        dropped=sum(status.dropped for status in statuses),
        in_parking=sum({status.name: status.in_parking for status in statuses}.values()),
        next_try_seconds=min(tries, default=None),
        dedup_held_seconds=max(held, default=None),
    )
