"""A STOMP broker as a kind of remote."""

from collections.abc import Iterator
from typing import Final

from adapters.link.descriptor import Fault, Guarantee, RemoteKind, Routing, UrlScheme, Written
from adapters.link.specs import End
from adapters.stomp.destinations import DestinationType, type_in_name
from adapters.stomp.remote.options import StompDestinationOptions, StompEndOptions, StompOptions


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


STOMP: Final = StompKind()
