"""How a kind of remote declares keys of its own for the route file.

It lists them as the fields of an `Options` class, each made with `key`. The loader reads them, and the editor schema,
`plan` and the manual show them, from that class alone.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from functools import cache
from typing import Any, Protocol, Self


class ValueType(Enum):
    """A type of value that the loader knows. All but a switch and headers give text."""

    NAME = auto()
    SWITCH = auto()
    HTTP_HEADERS = auto()  # by name; their values count as secrets
    ADDRESS = auto()  # names an end that is neither a queue, an exchange nor a stream
    ADDRESS_TEMPLATE = auto()  # likewise, but filled in for each message, which carries it as `Delivery.address`
    PATH_TEMPLATE = auto()  # such a template for a part of a URL; it may hold a token, and so counts as a secret
    KEY_TEMPLATE = auto()  # gives each message its new key


@dataclass(frozen=True, slots=True)
class WholeNumber:
    """A whole number from 1 to `most`."""

    most: int


@dataclass(frozen=True, slots=True)
class Duration:
    """A time from zero to `most`. Both it and `most` are in seconds."""

    most: int


@dataclass(frozen=True, slots=True)
class OneOf:
    """One of some words in lower case, each with the value that it stands for."""

    words: Mapping[str, object]
    advice: Mapping[str, str] = field(default_factory=dict)  # the error for a word that people are likely to try


# For any other type. It raises a ValueError that names the cause, in which `{value}` stands for what was typed.
TextParser = Callable[[str], object]


@dataclass(frozen=True, slots=True)
class KeySpec:
    """One key's type and description."""

    type: ValueType | WholeNumber | Duration | OneOf | TextParser
    description: str
    default: object
    otherwise: str
    is_list: bool


def key(
    value_type: ValueType | WholeNumber | Duration | OneOf | TextParser,
    description: str,
    default: object = None,
    *,
    otherwise: str = "",
    is_list: bool = False,
    is_secret: bool = False,
) -> Any:
    """A field of an `Options` class.

    `otherwise` says in words what holds without the key, where no value does. With `is_list` the key takes one value
    or several, and gives a tuple. A secret is kept out of logs and out of `plan`.
    """
    if value_type is ValueType.HTTP_HEADERS:
        spec = KeySpec(value_type, description, {}, otherwise, False)
        return field(default_factory=dict, repr=False, metadata={KeySpec: spec})
    metadata = {KeySpec: KeySpec(value_type, description, default, otherwise, is_list)}
    return field(default=default, repr=not is_secret and value_type is not ValueType.PATH_TEMPLATE, metadata=metadata)


@dataclass(frozen=True, slots=True)
class Address:
    """What names an end that is neither a queue, an exchange nor a stream. In `to` it may be a template."""

    text: str = field(repr=False)
    is_path: bool  # a part of a URL, which may hold a token
    key: str = field(default="", compare=False)  # under which the route file gives it


class _HasOptions(Protocol):
    @property
    def options(self) -> "Options": ...


@dataclass(frozen=True)
class Options:
    """The values of a kind's own keys, for a remote or for one end. This class itself has none."""

    @classmethod
    @cache
    def declared(cls) -> dict[str, KeySpec]:
        return {each.name: each.metadata[KeySpec] for each in fields(cls)}

    @classmethod
    def of(cls, holder: _HasOptions) -> Self:
        """Those of a remote or an end, or the defaults if it was made without any."""
        return holder.options if isinstance(holder.options, cls) else cls()

    def written_as(self, *types: ValueType) -> tuple[str, str] | None:
        """The first key of one of these types that has a value, and its text."""
        for name, each in self.declared().items():
            if each.type in types and (value := getattr(self, name)):
                return name, ", ".join(value) if each.is_list else value
        return None
