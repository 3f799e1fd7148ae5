"""An operator's order to replay, correct or drop messages, as the API takes it. The core carries it out."""

from functools import partial
from typing import Annotated, Any, Final

from msgspec import Meta, Struct
from msgspec.structs import replace

from adapters.http.convert import MAX_PROPERTIES
from adapters.http.errors import Failure, invalid, shown
from adapters.transport.text import text_bytes
from broker.api import Broker, Parking, ReplayLink, ReplayOptions, Selection
from broker.inspect.scope import Scope
from broker.model.dead_letter import HISTORY_HEADERS
from broker.model.message import MAX_KEY, Message
from broker.model.properties import NEUTRAL, encode_neutral, properties_of
from broker.model.sender_headers import USER_HEADER, demote_user_id, set_stamp
from gateway.links.manager import Links
from gateway.links.replays import direction_of, replay_queue
from gateway.parking.inspect import Filter, Text, case_of

_SITES_OWN: Final = (*HISTORY_HEADERS, "x-crossdock-")
_LONGEST_NAME: Final = 255

Serial = Annotated[int, Meta(ge=0)]
Number = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]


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
    """Which messages of which queue an order is for."""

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
