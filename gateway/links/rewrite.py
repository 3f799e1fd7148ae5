"""What a message looks like on the far side of a link, and whether it may go there at all."""

from collections.abc import Sequence
from typing import Final

from msgspec.structs import replace

from adapters.link.contract import Delivery, DestinationInfo, SourceInfo, Stamp
from adapters.link.stamp import Stamper, has_expired
from adapters.link.steps import Step, Stop, StopAction
from broker.model.federation import MAX_HOPS
from broker.model.message import MAX_KEY, Hop
from broker.model.sender_headers import unverified
from gateway.routes.model import Shovel
from gateway.routes.template import MAX_ADDRESS_BYTES, AddressRenderer, KeyRenderer, climbs

EXPIRED: Final = Stop(StopAction.DROP, "expired")
_ECHO: Final = Stop(StopAction.DROP, "echo", is_routine=True)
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
    """Makes the copy that one destination gets, with its path, id, headers and address, or stops the message.

    Another site gets the message as it is, and the stamp.
    """

    def __init__(
        self, site: str, shovel: Shovel, source_info: SourceInfo, destination_info: DestinationInfo, own_store: str
    ) -> None:
        share = shovel.source.share  # if there is one, its shovel has added the hop
        self._link = f"{site}/{shovel.name}"
        self._from, self._to = source_info.place, destination_info.place
        self._is_copy = self._from.exchange is not None or shovel.source.stream is not None
        if share is not None:
            self._is_copy = share.is_copy
        self._is_federated = shovel.federating is not None
        store, headers = source_info.store or own_store, dict(shovel.headers)
        self._returns = self._from == self._to and self._from.exchange is not None
        self._is_for_site = destination_info.site is not None
        # The stamp cannot know a message's former key, which the hop of a link that leads back must have.
        self._adds_hop = self._returns and self._is_for_site and share is None
        adds_hop = share is None and not self._adds_hop
        self.stamp = Stamp(self._link, self._from, store, headers, self._is_copy, self._is_federated, adds_hop)
        self._stamper = Stamper(self.stamp)
        self._max_body = 1 << 62 if destination_info.max_body is None else destination_info.max_body
        address = shovel.destination.address
        self._address = None if address is None else AddressRenderer(address, shovel.source.patterns)
        self._is_path = address is not None and address.is_path
        self._to_stream = shovel.destination.stream is not None
        self._serials_last = bool(source_info.store)

    def rewrite(self, delivery: Delivery, stepped: Delivery | Stop) -> Delivery | Stop:
        """`stepped` is what the link's steps made of the delivery, or without steps the delivery itself."""
        if isinstance(stepped, Stop):
            return stepped
        message, age_ms = stepped.message, delivery.age_ms
        if message.path and (stop := self._check_path(message.path, message.key)):
            return stop
        if len(message.body) > self._max_body:
            return Stop(StopAction.PARK, f"too large: {len(message.body)} bytes, where {self._max_body} are allowed")
        if len(message.key) > MAX_KEY:
            return Stop(StopAction.PARK, f"too large: its new key has more than {MAX_KEY} bytes")
        address = b""
        if self._address is not None:
            address = self._address.render(delivery.message.key, message.origin or self._from.site)
            if stop := self._check_address(address):
                return stop
        if age_ms and has_expired(message, age_ms):
            return EXPIRED
        hop_key = delivery.message.key if self._returns else b""
        if self._is_for_site:
            if self._adds_hop:
                hop = Hop(self._from.site, self._from.vhost, self._from.exchange or "", self._link, hop_key)
                return Delivery(delivery.serial, replace(message, path=(*message.path, hop)), age_ms)
            return delivery if stepped is delivery else replace(stepped, age_ms=age_ms)
        copy = replace(message)
        self._stamper.apply(copy, delivery.serial, age_ms, hop_key)
        return Delivery(delivery.serial, copy, 0, address, self._identity(delivery) if self._to_stream else b"")

    def _identity(self, delivery: Delivery) -> bytes:
        """A serial that outlives a connection names the message best. Without one, its id and key must."""
        message = delivery.message
        if self._serials_last or not message.id:
            return self._stamper.minted(delivery.serial)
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
