"""The problems of the site as a whole: its room, its files and its store."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Final

from gateway.observe.health.overview import Overview
from gateway.observe.health.problem import ERROR, WARNING, Problem
from gateway.routes.units import size, span

_CERTIFICATE_SECONDS: Final = 14 * 86400
_MOST_NAMED: Final = 3
_NEARLY: Final = 0.8
_NEARLY_ALL_CONNECTIONS: Final = 0.9
_ADVICE: Final = {
    "disk": "free some disk space, or empty the largest queues",
    "memory": "let consumers acknowledge what they hold, or raise `limits.memory`",
}


def of_room(seen: Overview) -> Iterator[Problem]:
    room, totals = seen.flow, seen.totals
    free = room.disk_free_bytes
    disk = f"{size(free or 0)} of disk is free, and `limits.disk_free` is {size(room.disk_floor_bytes)}"
    memory = f"messages take {size(room.message_bytes)} of the {size(room.message_limit_bytes)} that they may"
    if room.blocked:
        kind, figures = ("memory", memory) if "memory" in room.blocked else ("disk", "" if free is None else disk)
        who = "publishers and links" if room.links_blocked else "publishers"
        text = "; ".join(filter(None, [f"{who} are blocked: {room.blocked}", figures]))
        yield Problem(ERROR, kind, "blocked", "", text, _ADVICE[kind])
    elif room.held_back:
        places, cause = list(room.held_back), next(iter(room.held_back.values()))
        kind, figures = ("memory", memory) if "memory" in cause else ("disk", disk)
        named = ", ".join(places[:_MOST_NAMED]) + (
            f" and {len(places) - _MOST_NAMED} more" * (len(places) > _MOST_NAMED)
        )
        yield Problem(
            ERROR, kind, "blocked", "", f"publishers into {named} are blocked: {cause}; {figures}", _ADVICE[kind]
        )
    else:
        if free is not None and free < 2 * room.disk_floor_bytes:
            yield Problem(WARNING, "disk", "disk-low", "", f"publishers will soon be blocked: {disk}", _ADVICE["disk"])
        if room.message_bytes > _NEARLY * room.message_limit_bytes:
            text = f"publishers will soon be blocked: {memory}"
            yield Problem(WARNING, "memory", "memory-low", "", text, _ADVICE["memory"])
    if (limit := totals.connection_limit) is not None and totals.connections > _NEARLY_ALL_CONNECTIONS * limit:
        problem = partial(Problem, kind="connections", code="connections", name="", advice="raise `limits.connections`")
        if totals.connections >= limit:
            text = f"new clients are refused: the site has reached its limit of {limit:,} connections"
            yield problem(ERROR, text=text)
        else:
            yield problem(WARNING, text=f"the site has {totals.connections:,} of the {limit:,} connections that it may")


def of_files(seen: Overview, now: float) -> Iterator[Problem]:
    if errors := seen.route_file.errors:
        more = f" (and {len(errors) - 1} more)" if errors[1:] else ""
        text = f"the route file was refused, and the earlier one still runs: {errors[0]}{more}"
        yield Problem(ERROR, "routes", "routes-refused", seen.route_file.path.name, text, "correct it, and reload")
    for certificate in seen.certificates:
        left, name = certificate.expires_at - now, certificate.listener
        if left < _CERTIFICATE_SECONDS:
            text = f"the certificate of {name} " + (
                f"expires in {span(left)}" if left >= 0 else f"expired {span(-left)} ago"
            )
            yield Problem(
                ERROR if left < 0 else WARNING, "certificate", "certificate", name, text, "renew it, and reload"
            )


def of_store(seen: Overview, stuck_seconds: float) -> Iterator[Problem]:
    """`stuck_seconds` is 0 unless a commit has been awaited for too long."""
    store, kind = seen.store, seen.store["kind"]
    if store["problem"]:
        lacks_quorum = store["replicas"] < store["copies"] - 1  # so nothing is confirmed
        yield Problem(
            ERROR if lacks_quorum else WARNING, "store", "store", kind, store["problem"], "check the database"
        )
    elif store["went_back_at"] is not None:
        when = f"{datetime.fromtimestamp(store['went_back_at'], UTC):%Y-%m-%d %H:%M:%S} UTC"
        text = f"the store went backwards at {when}; messages may have been lost or repeated"
        yield Problem(
            WARNING, "store", "store-went-back", when, text, "send again what is missing, then acknowledge this"
        )
    if stuck_seconds:
        text = f"the store has committed nothing for {span(stuck_seconds)}, so nothing is confirmed"
        yield Problem(ERROR, "store", "store-stuck", kind, text, "check its disk or its database")
