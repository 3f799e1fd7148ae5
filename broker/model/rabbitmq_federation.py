"""Brokers that federate from here in RabbitMQ's way: bindings say whose they are, and messages where they were."""

from typing import Any, Final

from msgspec import Struct
from msgspec.structs import replace

from broker.model.federation import MAX_HOPS, InterestPath, selector_of
from broker.model.message import Message
from broker.model.properties import properties_of
from broker.model.settings import DEFAULT_VHOST, Binding, ExchangeType

# Both are lists of tables, the nearest broker first.
BOUND_FROM: Final = "x-bound-from"
RECEIVED_FROM: Final = "x-received-from"
CLUSTER: Final = "cluster-name"

_RAW_RECEIVED_FROM: Final = RECEIVED_FROM.encode()
_LONGEST_SITE: Final = 255


def site_name(cluster: str, vhost: str) -> str:
    """What such a broker is called among sites. It takes each of its vhosts for a place of its own."""
    return (cluster if vhost == DEFAULT_VHOST else f"{cluster}/{vhost}")[:_LONGEST_SITE]


def site_in(entry: Any) -> str:
    """Empty unless this entry of either list names one."""
    if not isinstance(entry, dict) or not isinstance(entry.get(CLUSTER), str):
        return ""
    return site_name(entry[CLUSTER], str(entry.get("vhost", DEFAULT_VHOST)))


class RabbitDownstream(Struct, frozen=True):
    """A RabbitMQ that federates from here, as one of its bindings describes it."""

    path: InterestPath
    hops: int  # it takes only messages that list fewer brokers than this

    def may_take(self, message: Message) -> bool:
        if _RAW_RECEIVED_FROM not in message.properties:
            return True
        entries = properties_of(message).headers.get(RECEIVED_FROM)
        if not isinstance(entries, list):
            return True
        return len(entries) < self.hops and self.path.sites[0] not in map(site_in, entries)

    def selector(self, binding: Binding, kind: ExchangeType) -> bytes:
        arguments = {name: value for name, value in binding.arguments.items() if name != BOUND_FROM}
        return selector_of(replace(binding, arguments=arguments), kind)


def downstream_of(binding: Binding) -> RabbitDownstream | None:
    entries = binding.arguments.get(BOUND_FROM)
    if not isinstance(entries, list) or not entries or not site_in(entries[0]):
        return None
    hops = entries[0].get("hops")
    sites = tuple(filter(None, map(site_in, entries[: MAX_HOPS - 1])))
    return RabbitDownstream(InterestPath(sites), hops if isinstance(hops, int) else MAX_HOPS)
