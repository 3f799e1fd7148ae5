"""What a message looks like on the far side of a link, and whether it may go there at all."""

from collections.abc import Sequence
from typing import Final

from msgspec.structs import replace

from adapters.link.contract import Delivery, DestinationInfo, SourceInfo
from adapters.link.steps import Step, Stop, StopAction
from broker.model.federation import MAX_HOPS
from broker.model.message import MAX_KEY, FederationHeader, Hop, Message
from broker.model.sender_headers import unverified
from gateway.routes.model import Shovel
from gateway.routes.template import MAX_ADDRESS_BYTES, AddressRenderer, KeyRenderer, climbs

# A time to live of 0 means "only if it can be delivered at once", and the link's own commit takes a moment.
_GRACE_MS: Final = 1000


_ECHO: Final = Stop(StopAction.DROP, "echo", is_routine=True)
_EXPIRED: Final = Stop(StopAction.DROP, "expired")
_LOOP: Final = Stop(StopAction.PARK, "loop: it has passed this link before")
_CLIMBS: Final = Stop(StopAction.PARK, "invalid path: its key would make a `.` or `..` segment")


def demote_senders(deliveries: list[Delivery]) -> None:
    """For what comes from a remote that is not trusted to name them."""
    for delivery in deliveries:
        delivery.message = unverified(delivery.message)


class KeyTemplate:
    """The step that gives each message its key at the destination. `site` is that of the source."""

    def __init__(self, renderer: KeyRenderer, site: str) -> None:
        self._render = renderer.render
        self._site = site

    def apply(self, batch: list[Delivery]) -> Sequence[Delivery | Stop]:
        render, site, changed = self._render, self._site, []
        for delivery in batch:
            message = delivery.message
            key = render(message.key, message.origin or site)
            changed.append(Delivery(delivery.serial, replace(message, key=key), delivery.age_ms))
        return changed


def steps_of(shovel: Shovel, source_info: SourceInfo) -> list[Step]:
    """The steps that a link's settings ask for, in the order in which they run."""
    steps: list[Step] = []
    renderer = KeyRenderer(shovel.destination.template, shovel.source.patterns)
    if not renderer.is_identity:
        steps.append(KeyTemplate(renderer, source_info.place.site))
    return steps


class Rewriter:
    """Makes the copy that one destination gets, with its path, id, headers and address, or stops the message."""

    def __init__(
        self, site: str, shovel: Shovel, source_info: SourceInfo, destination_info: DestinationInfo, own_store: str
    ) -> None:
        self._link = f"{site}/{shovel.name}"
        self._from, self._to = source_info.place, destination_info.place
        self._is_copy = self._from.exchange is not None or shovel.source.stream is not None
        self._is_share = shovel.source.share is not None  # its shovel has added the hop
        if shovel.source.share is not None:
            self._is_copy = shovel.source.share.is_copy
        self._returns = self._from == self._to and self._from.exchange is not None
        self._max_body = 1 << 62 if destination_info.max_body is None else destination_info.max_body
        self._minted = (source_info.store or own_store).encode() + b"-%x"
        self._headers = dict(shovel.headers) or None
        address = shovel.destination.address
        self._address = None if address is None else AddressRenderer(address, shovel.source.patterns)
        self._is_path = address is not None and address.is_path
        self._to_stream = shovel.destination.stream is not None
        self._serials_last = bool(source_info.store)
        self._is_federated = shovel.federating is not None
        self._hops: dict[str, tuple[Hop]] = {}

    def rewrite(self, delivery: Delivery, stepped: Delivery | Stop) -> Delivery | Stop:
        """`stepped` is what the link's steps made of the delivery, or without steps the delivery itself."""
        if isinstance(stepped, Stop):
            return stepped
        original, message = delivery.message, stepped.message
        origin, key = message.origin or self._from.site, message.key
        if message.path and (stop := self._check_path(message.path, key)):
            return stop
        if len(message.body) > self._max_body:
            return Stop(StopAction.PARK, f"too large: {len(message.body)} bytes, where {self._max_body} are allowed")
        if len(key) > MAX_KEY:
            return Stop(StopAction.PARK, f"too large: its new key has more than {MAX_KEY} bytes")
        address = b"" if self._address is None else self._address.render(original.key, origin)
        if address and (stop := self._check_address(address)):
            return stop
        # The client ids of one site mean nothing at another.
        copy = replace(message, origin=origin, path=message.path + self._hop(original), sender="")
        header = message.federation_header
        if self._is_federated and self._is_copy:
            copy.federation_header = (
                FederationHeader("", 0, 1)
                if header is None
                else FederationHeader(header.store, header.serial, header.hops + 1, header.kind)
            )
        else:
            copy.more_keys, copy.federation_header, copy.version, header = (), None, None, None
            if self._is_federated:  # work may come back if its consumer leaves, and is then no repeat
                copy.path, copy.attempt = message.path, message.attempt + 1
        if not copy.id:
            minted = (
                self._minted % delivery.serial if header is None else b"%b-%x" % (header.store.encode(), header.serial)
            )
            copy.id, copy.minted, copy.amended = copy.minted or minted, b"", True
        if self._headers is not None:
            copy.added, copy.amended = {**(copy.added or {}), **self._headers}, True
        if delivery.age_ms and copy.ttl_ms >= 0:
            if delivery.age_ms > copy.ttl_ms + _GRACE_MS:
                return _EXPIRED
            copy.ttl_ms, copy.amended = max(copy.ttl_ms - delivery.age_ms, 0), True
        return Delivery(delivery.serial, copy, 0, address, self._identity(delivery) if self._to_stream else b"")

    def _identity(self, delivery: Delivery) -> bytes:
        """A serial that outlives a connection names the message best. Without one, its id and key must."""
        message = delivery.message
        if self._serials_last or not message.id:
            return self._minted % delivery.serial
        return b"%d %d %b%b" % (message.attempt, len(message.id), message.id, message.key)

    def _check_address(self, address: bytes) -> Stop | None:
        if len(address) > MAX_ADDRESS_BYTES:
            return Stop(StopAction.PARK, f"too large: its key makes an address of more than {MAX_ADDRESS_BYTES} bytes")
        return _CLIMBS if self._is_path and climbs(address) else None

    def _check_path(self, path: tuple[Hop, ...], key: bytes) -> Stop | None:
        """A copy that stops leaves its original behind. A moved message is the only one, so it is parked."""
        to = self._to
        for hop in () if self._is_federated else path:  # federation has its own rules, in the core
            if hop.link == self._link:
                return _ECHO if self._is_copy else _LOOP
            is_back = self._is_copy and hop.site == to.site and hop.vhost == to.vhost and hop.exchange == to.exchange
            # A link from an exchange to itself only changes keys, so there a new key is a new place.
            if is_back and (not self._returns or hop.key == key):
                return _ECHO
        return Stop(StopAction.PARK, f"loop: it has passed {MAX_HOPS} links") if len(path) >= MAX_HOPS else None

    def _hop(self, message: Message) -> tuple[Hop, ...]:
        if self._is_share:
            return ()
        place = self._from
        exchange = message.exchange if place.exchange is None else place.exchange
        if self._returns:
            return (Hop(place.site, place.vhost, exchange, self._link, message.key),)
        hop = self._hops.get(exchange)
        if hop is None:
            self._hops = {exchange: (hop := (Hop(place.site, place.vhost, exchange, self._link),))}
        return hop
