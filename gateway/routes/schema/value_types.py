"""The kinds of value that many sections share."""

from collections.abc import Mapping
from enum import Enum
from typing import Annotated, Any, TypeVar

from broker.model.settings import Rate
from gateway.routes.schema import values
from gateway.routes.schema.fields import ByName, OneOrMore, Parsed
from gateway.routes.yaml.tree import Scalar

T = TypeVar("T")


def choice(choices: Mapping[str, Any]) -> Parsed:
    return Parsed(values.choice(choices))


def member(*members: Enum) -> Parsed:
    return choice({member.value: member for member in members})


Many = Annotated[list[T], OneOrMore()]
AnyNumberOf = Annotated[list[T], OneOrMore(may_be_empty=True)]
Named = Annotated[dict[Scalar, T], ByName()]

Text = Annotated[Scalar, Parsed(values.printable_text)]
Secret = Annotated[Scalar, Parsed(lambda value: value)]
Name = Annotated[Scalar, Parsed(values.name)]
ExchangeName = Annotated[Scalar, Parsed(values.name, may_be_empty=True)]
Headers = Named[Annotated[Scalar, Parsed(lambda value: value, may_be_empty=True)]]
Switch = Annotated[bool, choice(values.SWITCH)]
Count = Annotated[int, Parsed(values.whole_number())]
Size = Annotated[int, Parsed(values.size())]
Milliseconds = Annotated[int, Parsed(values.duration())]
PerSecond = Annotated[Rate, Parsed(values.rate)]
Qos = Annotated[int, Parsed(values.qos)]
