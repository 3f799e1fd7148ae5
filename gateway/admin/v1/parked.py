"""The routes under /v1/parked: listing, correcting, replaying and dropping parked messages and dead letters."""

import logging
from fnmatch import fnmatchcase
from functools import partial
from typing import Annotated, Any, Final, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from adapters.http.convert import MAX_PROPERTIES, to_delivery
from adapters.http.errors import Failure, invalid, json_response, shown
from adapters.http.urls import QueryOptions, whole_number
from adapters.transport.text import bytes_text, id_text, text_bytes
from broker.api import Broker, Entry, Parking, ParkingResult, ReplayLink, ReplayOptions, Selection
from broker.inspect import views
from broker.inspect.queue_scans import Holding, holding_queues
from broker.inspect.scope import Scope
from broker.model.dead_letter import HISTORY_HEADERS, cause_of
from broker.model.identity import Identity, Right
from broker.model.message import MAX_KEY, Message
from broker.model.properties import NEUTRAL, encode_neutral, properties_of
from broker.model.sender_headers import USER_HEADER, demote_user_id, set_stamp
from broker.model.trace import traced_id
from gateway.admin.auth import AdminAuth
from gateway.admin.docs import body_like, options
from gateway.admin.site import Site
from gateway.links.manager import Links
from gateway.links.replays import direction_of, replay_queue
from gateway.routes.problems import did_you_mean

log = logging.getLogger("crossdock.links")

Text = Annotated[str, Meta(min_length=1, max_length=1000)]
Serial = Annotated[int, Meta(ge=0)]
Number = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]

_TEXT_FILTERS: Final = ("id", "reason", "key", "origin")
_SITES_OWN: Final = (*HISTORY_HEADERS, "x-crossdock-")
_LONGEST_NAME: Final = 255
_MOST_LISTED: Final = 1000
_BESIDE_THE_BODY: Final = 1 << 20
_LARGEST: Final = (1 << 63) - 1

_QUEUE: Final = {"queue": "Required; /v1/parked lists them", "vhost": "By default /"}
_LIST_OPTIONS: Final = options(
    **_QUEUE,
    offset="How many to skip",
    limit=f"100 by default, and at most {_MOST_LISTED}",
    older_than="Seconds that it has waited here",
    id="Its id",
    reason="Part of its reason",
    key="Its key, where * is any text",
    origin="The site where it was first published",
)
_CHOOSING: Final = "Choose by `serials`, by a filter as in the list, or with `all`. `dry_run` only counts."
_CHOICE: Final = body_like({"queue": "up.parked", "all": True, "dry_run": True})


class Case(Struct):
    """One message, as the list shows it."""

    serial: int
    id: str
    reason: str
    origin: str
    age_seconds: float
    exchange: str
    key: str
    size: int
    source: str


class Filter(Struct, kw_only=True, forbid_unknown_fields=True):
    """A message matches if it fits every part that is given."""

    id: Text | None = None
    reason: Text | None = None
    key: Text | None = None
    origin: Text | None = None
    older_than: Annotated[float, Meta(ge=0)] | None = None

    @property
    def is_empty(self) -> bool:
        return all(part is None for part in (self.id, self.reason, self.key, self.origin, self.older_than))

    def matches(self, case: Case) -> bool:
        return (
            self.id in (None, case.id)
            and self.origin in (None, case.origin)
            and (self.reason is None or self.reason.lower() in case.reason.lower())
            and (self.key is None or fnmatchcase(case.key, self.key))
            and (self.older_than is None or case.age_seconds >= self.older_than)
        )


def case_of(broker: Broker, queue: Parking, entry: Entry) -> Case:
    message = entry.message
    cause = cause_of(queue.name, message)
    return Case(
        entry.serial,
        id_text(traced_id(message, entry.serial, broker.store_id)),
        cause.reason,
        message.origin or broker.site,
        max(broker.clock.now() - entry.stamp, 0) / 1000,
        message.exchange,
        bytes_text(message.key),
        len(message.body),
        cause.source,
    )


async def listed(broker: Broker, queue: Parking, wanted: Filter, offset: int, count: int) -> list[Case]:
    start, offset = (offset, 0) if wanted.is_empty else (0, offset)
    cases: list[Case] = []
    async for entries in queue.batches(start):
        found = [case for entry in entries if wanted.matches(case := case_of(broker, queue, entry))]
        cases += found[offset:]
        offset = max(offset - len(found), 0)
        if len(cases) >= count:
            break
    return cases[:count]


class Change(Struct, forbid_unknown_fields=True):
    """An operator's correction."""

    body: str | None = None
    body_base64: bytes | None = None
    key: str | None = None
    headers: dict[str, str | Number | float | bool | None] = {}  # None removes one

    @property
    def new_body(self) -> bytes | None:
        return self.body_base64 if self.body is None else self.body.encode()

    def check(self, message_size: int) -> None:
        if self.body is not None and self.body_base64 is not None:
            raise invalid("give one of `body` and `body_base64`")
        if len(self.new_body or b"") > message_size:
            raise Failure(413, "too_large", f"the body is larger than the limit of {message_size} bytes")
        if len(text_bytes(self.key or "")) > MAX_KEY:
            raise Failure(413, "too_large", f"the key is longer than {MAX_KEY} bytes")
        if sum([len(f"{name}{value}".encode()) for name, value in self.headers.items()]) > MAX_PROPERTIES:
            raise Failure(413, "too_large", f"the headers are larger than the limit of {MAX_PROPERTIES} bytes")
        for name in self.headers:
            if not 0 < len(name.encode()) <= _LONGEST_NAME:
                raise invalid(f"a header's name must have from 1 to {_LONGEST_NAME} bytes")
            if name.strip().lower().startswith(_SITES_OWN):
                raise invalid(f"the header {shown(name)} is the site's own, and cannot be changed")


def corrected(message: Message, change: Change, user: str) -> Message:
    body, key = change.new_body, change.key
    message = replace(
        message, body=message.body if body is None else body, key=message.key if key is None else text_bytes(key)
    )
    demote_user_id(message)  # its publisher no longer vouches for it
    if change.headers:
        _change_headers(message, change.headers)
    if (message.added or {}).get(USER_HEADER):
        set_stamp(message, user, "")
    return message


def _change_headers(message: Message, headers: dict[str, Any]) -> None:
    gone = {name for name, value in headers.items() if value is None}
    own = properties_of(replace(message, added=None))
    # An added header hides the publisher's, but only new properties can be without one.
    if gone & own.headers.keys():
        own.headers = {name: value for name, value in own.headers.items() if name not in gone}
        message.format, message.properties = NEUTRAL, encode_neutral(own)
    added = {name: value for name, value in {**(message.added or {}), **headers}.items() if name not in gone}
    message.added, message.amended = added or None, True


class Choice(Filter, kw_only=True):
    """Which messages of which queue an operator's order is for. The core carries it out."""

    queue: Text
    vhost: str = "/"
    serials: Annotated[list[Serial], Meta(min_length=1, max_length=10_000)] | None = None
    all: bool = False
    up_to: Serial | None = None
    dry_run: bool = False

    def selection(self, broker: Broker, queue: Parking) -> Selection:
        return Selection(
            self.serials, lambda entry: self.matches(case_of(broker, queue, entry)), self.up_to, self.dry_run
        )


class ReplayChoice(Choice, kw_only=True):
    """Also where they are to go, and how they are to be corrected."""

    to_queue: Text | None = None
    change: Change | None = None

    def options(self, links: Links, scope: Scope) -> ReplayOptions:
        correct = None if self.change is None else partial(corrected, change=self.change, user=scope.who.user)
        return ReplayOptions(scope, partial(self._links, links), self.to_queue, correct)

    def _links(self, links: Links) -> list[ReplayLink]:
        """Those whose parking queue it is."""
        owner = self.queue.rpartition(".")[0], self.vhost or "/"
        return [
            ReplayLink(direction_of(link.shovel), replay_queue(link.shovel), link.take_replays)
            for named in links.by_name.values()
            for link in named
            if (link.name, link.shovel.vhost) == owner
        ]


C = TypeVar("C", bound=Choice)


def routes(site: Site, auth: AdminAuth) -> APIRouter:
    router = APIRouter(tags=["parked messages"])
    monitor, admin = Depends(auth.monitor_scope), Depends(auth.admin_scope)

    @router.get("/v1/parked", summary="The parking and dead-letter queues")
    async def queues(scope: Annotated[Scope, monitor]) -> Response:
        return json_response(await _holdings(site, scope))

    @router.get(
        "/v1/parked/messages",
        summary="What waits in one of them, and why",
        openapi_extra=_LIST_OPTIONS,
    )
    async def messages(request: Request, scope: Annotated[Scope, monitor]) -> Response:
        options = QueryOptions(request, ("queue", "vhost", "offset", "limit", "older_than", *_TEXT_FILTERS))
        queue = await _find(site, scope, options.text("vhost"), options.text("queue"))
        wanted = Filter(older_than=options.seconds("older_than", 0, 0, 1e9) or None)
        wanted = replace(wanted, **{name: options.text(name) or None for name in _TEXT_FILTERS})
        offset, limit = options.number("offset", 0, 0, _LARGEST), options.number("limit", 100, 1, _MOST_LISTED)
        cases = await listed(site.broker, queue, wanted, offset, limit + 1)
        return json_response({"messages": cases[:limit], "more": len(cases) > limit})

    @router.get(
        "/v1/parked/messages/{serial}",
        summary="One message, with its headers and body",
        openapi_extra=options(**_QUEUE),
    )
    async def message(serial: str, request: Request, scope: Annotated[Scope, admin]) -> Response:
        options = QueryOptions(request, ("queue", "vhost"))
        queue = await _enter(site, scope, options.text("vhost"), options.text("queue"))
        entry = await queue.find(whole_number(serial, "the serial", 0, _LARGEST))
        if entry is None:
            raise Failure(404, "not_found", f"no message {serial} waits in {queue.place}")
        case = asdict(case_of(site.broker, queue, entry))
        return json_response(case | {"message": to_delivery(entry.message)})

    @router.post(
        "/v1/parked/replay",
        summary="Send messages back to what parked or dead-lettered them",
        description=f"{_CHOOSING} `to_queue` names another queue, and `change` a new `body`, `key` or `headers`.",
        openapi_extra=_CHOICE,
    )
    async def replay(request: Request, scope: Annotated[Scope, admin]) -> Response:
        choice = await _read(site, request, ReplayChoice)
        queue = await _enter(site, scope, choice.vhost, choice.queue)
        if choice.to_queue is not None:
            await _find(site, scope, choice.vhost, choice.to_queue, Right.WRITE)
        if choice.change is not None:
            scope.check_all_of(choice.vhost or "/")  # a new key or header could lead anywhere
            choice.change.check(site.broker.limits.message_size)
            if choice.change.new_body is not None and len(choice.serials or ()) != 1:
                raise invalid("a new body is for one message, so name exactly one serial")
        result = await queue.replay(choice.selection(site.broker, queue), choice.options(site.links, scope))
        return _answer(result, choice, queue, "replayed", scope.who)

    @router.post("/v1/parked/drop", summary="Delete messages for good", description=_CHOOSING, openapi_extra=_CHOICE)
    async def drop(request: Request, scope: Annotated[Scope, admin]) -> Response:
        choice = await _read(site, request, Choice)
        queue = await _enter(site, scope, choice.vhost, choice.queue)
        return _answer(await queue.drop(choice.selection(site.broker, queue)), choice, queue, "dropped", scope.who)

    return router


async def _holdings(site: Site, scope: Scope) -> list[Holding]:
    return [each for each in await holding_queues(site.broker) if scope.has_queue(each.vhost, each.queue)]


async def _enter(site: Site, scope: Scope, vhost_name: str | None, name: str | None) -> Parking:
    """To see or move messages, even an admin of the whole site must be one of the vhost's users."""
    scope.who.check_vhost(vhost_name or "/")
    return await _find(site, scope, vhost_name, name)


async def _find(
    site: Site, scope: Scope, vhost_name: str | None, name: str | None, right: Right = Right.READ
) -> Parking:
    vhost_name = vhost_name or "/"
    scope.check_vhost(vhost_name)
    if not name:
        raise invalid("name a `queue`; /v1/parked lists them")
    if vhost_name not in views.vhosts(site.broker):
        raise Failure(404, "no_vhost", f"vhost {shown(vhost_name)} not found")
    scope.check_queue(vhost_name, right, name)
    if views.stream(site.broker, vhost_name, name):
        raise Failure(404, "not_found", f"{shown(name)} is a stream, not a queue")
    if views.queue(site.broker, vhost_name, name) is None:
        known = [holding.queue for holding in await _holdings(site, scope) if holding.vhost == vhost_name]
        raise Failure(404, "not_found", f"no queue {shown(name)} in vhost {vhost_name!r}{did_you_mean(name, known)}")
    return site.broker.admin(vhost_name).parking(name, scope.who.user)


async def _read(site: Site, request: Request, kind: type[C]) -> C:
    choice = await site.request_limits.read(request, kind, 2 * site.broker.limits.message_size + _BESIDE_THE_BODY)
    if [choice.serials is not None, not choice.is_empty, choice.all].count(True) != 1:
        raise invalid("choose the messages in one way: by `serials`, by a filter, or with `all`")
    return choice


def _answer(result: ParkingResult, choice: Choice, queue: Parking, action: str, who: Identity) -> Response:
    if choice.serials is not None and not result.matched:
        raise Failure(404, "not_found", f"no such message waits in {queue.place}")
    if result.done:
        by = f"the user {who.user!r}" if who.user else "an operator"
        fields = {"queue": queue.name, "event": f"parked_{action}", "user": who.user}
        log.info("%s %s %d of the messages in %s", by, action, result.done, queue.place, extra=fields)
    return json_response(result)
