"""What a link adds to each message that it carries: its origin, a hop in its path, an id and headers."""

from typing import Final

from adapters.link.contract import Delivery, Stamp
from broker.model.message import FederationHeader, Hop, Message

# A time to live of 0 means "only if it can be delivered at once", and the link's own commit takes a moment.
_GRACE_MS: Final = 1000


def has_expired(message: Message, age_ms: int) -> bool:
    return age_ms > _GRACE_MS and 0 <= message.ttl_ms < age_ms - _GRACE_MS


class Stamper:
    """Applies one link's stamp."""

    def __init__(self, stamp: Stamp) -> None:
        self._stamp = stamp
        self._site = stamp.place.site or stamp.link  # whatever has crossed a link has an origin
        self._exchange = stamp.place.exchange
        self._adds_hop = stamp.adds_hop
        self._is_federated = stamp.is_federated
        self._counts_hops = stamp.is_federated and stamp.is_copy
        self._headers = stamp.headers or None
        self._minted = stamp.store.encode().replace(b"%", b"%%") + b"-%x"
        self._hop_exchange: str | None = None
        self._hop: tuple[Hop, ...] = ()

    def minted(self, serial: int) -> bytes:
        return self._minted % serial

    def apply_all(self, deliveries: list[Delivery]) -> list[int]:
        """Returns the serials of those that have expired."""
        expired: list[int] = []
        for delivery in deliveries:
            if delivery.age_ms and has_expired(delivery.message, delivery.age_ms):
                expired.append(delivery.serial)
            self.apply(delivery.message, delivery.serial, delivery.age_ms)
        return expired

    def apply(self, message: Message, serial: int, age_ms: int, hop_key: bytes = b"") -> None:
        """To the link's own copy. `hop_key` is for a link that leads back to its source's exchange."""
        if not message.origin:
            message.origin = self._site
        if message.sender:  # the client ids of one site mean nothing at another
            message.sender = ""
        header = message.federation_header
        if self._counts_hops:
            message.federation_header = (
                FederationHeader("", 0, 1)
                if header is None
                else FederationHeader(header.store, header.serial, min(header.hops + 1, 255), header.kind)
            )
        elif header is not None or message.more_keys or message.version is not None:
            message.more_keys, message.federation_header, message.version, header = (), None, None, None
        if self._is_federated and not self._counts_hops:  # work may come back if its consumer leaves, as no repeat
            message.attempt = (message.attempt + 1) % (1 << 63)
        elif self._adds_hop:
            message.path += self._hop_of(message, hop_key)
        if not message.id:
            minted = self._minted % serial if header is None else b"%b-%x" % (header.store.encode(), header.serial)
            message.id, message.minted, message.amended = message.minted or minted, b"", True
        if self._headers is not None:
            message.added, message.amended = {**(message.added or {}), **self._headers}, True
        if age_ms and message.ttl_ms >= 0:
            message.ttl_ms, message.amended = max(message.ttl_ms - age_ms, 0), True

    def _hop_of(self, message: Message, key: bytes) -> tuple[Hop, ...]:
        exchange = message.exchange if self._exchange is None else self._exchange
        if key or exchange != self._hop_exchange:
            self._hop = (Hop(self._site, self._stamp.place.vhost, exchange, self._stamp.link, key),)
            self._hop_exchange = None if key else exchange
        return self._hop
