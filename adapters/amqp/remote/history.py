"""Where a federated message has been, as it is written down for another AMQP broker and read back from one."""

from typing import Any, Final

from msgspec import ValidationError, convert
from xxhash import xxh3_64_intdigest

from adapters.amqp.content import HEADERS, join_properties
from adapters.amqp.remote.convert import checked_fields
from adapters.amqp.server.federation_upstream import FEDERATION_HEADER_HEADER
from adapters.amqp.tables import decode_value, encode_value, join_table, long, split_table
from broker.model.federation import MAX_HOPS
from broker.model.message import FederationHeader, Hop, Message
from broker.model.rabbitmq_federation import CLUSTER, RECEIVED_FROM, site_in

_RECEIVED_FROM: Final = RECEIVED_FROM.encode()
_FEDERATION_HEADER: Final = FEDERATION_HEADER_HEADER.encode()
_ARRAY: Final = b"A"
_ARRAY_START: Final = 5


class _Headers:
    """Those of well-formed properties, each as it was written."""

    def __init__(self, properties: bytes) -> None:
        self._fields = checked_fields(properties)
        self.values = dict(split_table(self._fields.get(HEADERS, b"")))

    def received_from(self) -> list[Any]:
        value = self.values.get(_RECEIVED_FROM, b"")
        return decode_value(value) if value.startswith(_ARRAY) else []

    def prepend_received_from(self, entries: bytes) -> None:
        earlier = self.values.get(_RECEIVED_FROM, b"")
        kept = earlier[_ARRAY_START:] if earlier.startswith(_ARRAY) else b""
        self.values[_RECEIVED_FROM] = _ARRAY + long(entries + kept)

    def properties(self) -> bytes:
        self._fields[HEADERS] = join_table(list(self.values.items()))
        return join_properties(self._fields)


def received_entry(uri: str, cluster: str, vhost: str, exchange: str) -> bytes:
    return encode_value({"uri": uri, "exchange": exchange, CLUSTER: cluster, "vhost": vhost})


def with_federation_header(message: Message, properties: bytes) -> bytes:
    """For an exchange there. `x-received-from` gains each site on the tour that it does not list yet."""
    federation_header, headers = message.federation_header or FederationHeader("", 0), _Headers(properties)
    listed = set(map(site_in, headers.received_from()))
    hops = [hop for hop in reversed(_toured(message.path, federation_header)) if hop.site not in listed]
    entries = [received_entry(f"crossdock://{hop.site}", hop.site, hop.vhost, hop.exchange) for hop in hops]
    headers.prepend_received_from(b"".join(entries))
    headers.values[_FEDERATION_HEADER] = encode_value(
        [federation_header.store, federation_header.serial, federation_header.hops]
    )
    return headers.properties()


def read_federation_header(message: Message, own_entry: bytes) -> None:
    """For a message from an exchange there, which `own_entry` names. Its tour and path then tell where it has been."""
    if message.amended:  # its properties cannot be read
        return
    headers = _Headers(message.properties)
    federation_header = _federation_header_in(headers.values.pop(_FEDERATION_HEADER, b""), len(message.path))
    known = {hop.site for hop in _toured(message.path, federation_header)}
    more = [
        Hop(site, str(entry.get("vhost", "")), str(entry.get("exchange", "")), "")
        for entry in reversed(headers.received_from()[:MAX_HOPS])
        if (site := site_in(entry)) and site not in known and entry[CLUSTER] not in known
    ]
    if hops := min(federation_header.hops + len(more), MAX_HOPS):
        message.path += tuple(more)
        message.federation_header = FederationHeader(federation_header.store, federation_header.serial, hops)
        message.origin = message.origin or message.path[0].site
    headers.prepend_received_from(own_entry)
    message.properties = headers.properties()


def read_crossings(message: Message) -> None:
    """Work that RabbitMQ's plugin took there is no repeat. The plugin lists its crossings in `x-received-from`."""
    if not message.amended and _RECEIVED_FROM in message.properties:
        crossings = _Headers(message.properties).values.get(_RECEIVED_FROM, b"")
        message.attempt = xxh3_64_intdigest(crossings, message.attempt) >> 2


def _toured(path: tuple[Hop, ...], federation_header: FederationHeader) -> tuple[Hop, ...]:
    return path[-federation_header.hops :] if federation_header.hops else ()


def _federation_header_in(value: bytes, path_length: int) -> FederationHeader:
    try:
        federation_header = convert(decode_value(value or b"V"), FederationHeader)
    except ValidationError:
        return FederationHeader("", 0)
    return federation_header if federation_header.hops <= path_length else FederationHeader("", 0)
