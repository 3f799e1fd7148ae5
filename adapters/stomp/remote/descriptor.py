"""A STOMP broker as a kind of remote."""

from collections.abc import Iterator
from dataclasses import dataclass

from adapters.link.descriptor import Fault, Guarantee, RemoteKind, Routing, UrlScheme, Written
from adapters.link.keys import OneOf, Options, ValueType, key
from adapters.link.specs import End
from adapters.stomp.destinations import DestinationType, type_in_name


def _version(text: str) -> str:
    if text not in ("1.2", "1.1"):
        raise ValueError("{value} is not `1.2` or `1.1`")
    return text


@dataclass(frozen=True)
class StompOptions(Options):
    version: str | None = key(_version, "The version of STOMP: `1.2` or `1.1`.", otherwise="The newest that works")


@dataclass(frozen=True)
class StompEndOptions(Options):
    destination: str = key(
        ValueType.ADDRESS, "What to subscribe to, such as `/queue/orders`.", "", otherwise="Required"
    )
    destination_type: DestinationType | None = key(
        OneOf({each.value: each for each in DestinationType}),
        "Whether a [`destination` without a prefix](other-brokers.md#stomp) is a `queue` or a `topic`, "
        "for a broker that cannot tell.",
    )

    @property
    def known_type(self) -> DestinationType | None:
        """As far as the route file tells."""
        return self.destination_type or type_in_name(self.destination)


@dataclass(frozen=True)
class StompDestinationOptions(StompEndOptions):
    destination: str = key(
        ValueType.ADDRESS_TEMPLATE, "Where to send, as a [template](route-file.md#templates).", "", otherwise="Required"
    )


class StompKind(RemoteKind):
    name = "stomp"
    label = title = "STOMP"
    noun = "a STOMP remote"
    guarantees = (
        Guarantee(
            "STOMP", "Once with an `amqp-message-id`, or from ActiveMQ Classic; else at least once", "At least once"
        ),
    )
    schemes = (UrlScheme("stomp", 61613, "stomps", 61614),)
    routing = Routing.ADDRESSES
    source_keys = destination_keys = ()
    remote_options = StompOptions
    source_options = StompEndOptions
    destination_options = StompDestinationOptions
    connector = "adapters.stomp.remote.connector:StompConnector"

    def check_source(self, end: End, written: Written) -> Iterator[Fault]:
        return _check_end("from", end, written)

    def check_destination(self, end: End, written: Written) -> Iterator[Fault]:
        return _check_end("to", end, written)

    def collects(self, source: End) -> bool:
        return StompEndOptions.of(source).known_type is DestinationType.TOPIC

    def remarks(self, destination: End) -> Iterator[str]:
        if given := StompEndOptions.of(destination).destination_type:
            yield f"a {given.value}, by its `destination_type`"


def _check_end(role: str, end: End, written: Written) -> Iterator[Fault]:
    options = StompEndOptions.of(end)
    if written.lacks("destination"):
        yield Fault(f"`{role}` needs a `destination`, such as `/queue/orders`")
    if (named := type_in_name(options.destination)) and options.destination_type not in (None, named):
        cause = f"`destination` names a {named.value} by its prefix; leave out `destination_type`, or the prefix"
        yield Fault(cause, "destination_type")
