"""Asks the real router where a message would go, one exchange at a time, for `crossdock explain`."""

from typing import NamedTuple

from broker.broker import Broker
from broker.model.message import Message
from broker.model.settings import Binding
from broker.routing.exchange import Exchange, LiveSubscription


class Branch(NamedTuple):
    """A queue, a stream or an exchange to which an exchange passes the message."""

    name: str
    is_exchange: bool
    binding: Binding | None  # None where it goes by name, to an alternate exchange or to a federation's buffer


class DownstreamVerdict(NamedTuple):
    """Whether a federation's buffer could take the message, if its site had interest in it."""

    carries_key: bool
    is_within_hops: bool
    max_hops: int | None


def branches(broker: Broker, vhost: str, exchange: str, message: Message, is_retained: bool) -> list[Branch]:
    host = broker._vhosts[vhost]
    source = host.exchanges[exchange]
    bindings = {edge.target: edge.binding for edge in source.match(message)}
    targets = list(dict.fromkeys(host.router.targets(source, message)))
    if source.federated:
        targets += host.federation.buffers_for([source.federated], message, is_retained)
    return [
        Branch(target.name, isinstance(target, Exchange), bindings.get(target))
        for target in targets
        if not isinstance(target, LiveSubscription)
    ]


def downstream_verdict(broker: Broker, vhost: str, buffer: str, message: Message) -> DownstreamVerdict | None:
    """None if no federation collects in that buffer."""
    found = broker._vhosts[vhost].federation.downstreams.get(buffer)
    if found is None:
        return None
    return DownstreamVerdict(found.carries([message.key]), found.may_take(message), found.record.options.max_hops)
