"""The route file's keys for a STOMP remote and its ends. Both its descriptor and its connector read them."""

from dataclasses import dataclass

from adapters.link.keys import Choice, Form, Options, key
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
    destination: str = key(Form.ADDRESS, "What to subscribe to, such as `/queue/orders`.", "", otherwise="Required")
    destination_type: DestinationType | None = key(
        Choice({each.value: each for each in DestinationType}),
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
        Form.ADDRESS_TEMPLATE, "Where to send, as a [template](route-file.md#templates).", "", otherwise="Required"
    )
