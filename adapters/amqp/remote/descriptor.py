"""An AMQP 0-9-1 broker as a kind of remote."""

from collections.abc import Iterator

from adapters.link.descriptor import PATTERN_KEYS, Fault, Guarantee, RemoteKind, UrlScheme, Written
from adapters.link.specs import End
from broker.model.settings import BUILT_IN_EXCHANGES, ExchangeType


class AmqpKind(RemoteKind):
    name = "amqp"
    label = "AMQP"
    noun = "an AMQP remote"
    title = "AMQP 0-9-1"
    guarantees = (Guarantee("AMQP", "Once with a `message-id`, or from a stream; else at least once", "At least once"),)
    schemes = (UrlScheme("amqp", 5672, "amqps", 5671),)
    can_federate = True
    connector = "adapters.amqp.remote.connector:AmqpConnector"

    def check_source(self, end: End, written: Written) -> Iterator[Fault]:
        is_direct = end.exchange is not None and BUILT_IN_EXCHANGES.get(end.exchange) is ExchangeType.DIRECT
        if is_direct and written.lacks(*PATTERN_KEYS):
            yield Fault("an AMQP remote cannot copy all of a direct exchange; list each `key`")
