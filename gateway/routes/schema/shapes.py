"""What a value's text may look like, in JSON Schema. A shape may allow more than its parser does, but never less."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Generic, TypeVar

from gateway.routes.yaml.tree import Scalar

T = TypeVar("T")
JsonSchema = dict[str, Any]

# An editor takes `007` for a number and `no` for a switch, where the loader reads text.
ANY_TEXT: Final[JsonSchema] = {"type": ["string", "number", "boolean"]}
_VARIABLE: Final = r"\$\{"


def as_code(value: object) -> str:
    return f"`{value}`"


@dataclass(frozen=True)
class Shaped(Generic[T]):
    """A parser that knows the shape of what it accepts, and how the manual writes a value that it gave."""

    parse: Callable[[Scalar], T]
    shape: Mapping[str, Any] = field(hash=False)
    spell: Callable[[Any], str] = as_code

    def __call__(self, value: Scalar) -> T:
        return self.parse(value)


def shaped(shape: JsonSchema, spell: Callable[[Any], str] = as_code) -> Callable[[Callable[[Scalar], T]], Shaped[T]]:
    return lambda parse: Shaped(parse, shape, spell)


def text_like(pattern: str, expected: str, *types: str) -> JsonSchema:
    """Text with a variable in it always fits. `patternErrorMessage` is what editors show instead of the pattern."""
    either = rf"^\s*(?:{pattern})\s*$|{_VARIABLE}"
    return {"type": ["string", *types], "pattern": either, "patternErrorMessage": f"Expected {expected}."}


def any_case(words: Iterable[str]) -> str:
    """JSON Schema's patterns have no flags."""

    def spell(char: str) -> str:
        return f"[{char.lower()}{char.upper()}]" if char.isalpha() else re.sub(r"[^\w-]", r"\\\g<0>", char)

    return "|".join("".join(map(spell, word)) for word in words)


def one_of_words(words: Iterable[str]) -> JsonSchema:
    """The `enum` is for completion, and holds what an editor makes of `true` and `1`."""
    words = list(words)
    offered = [int(word) if word.isdigit() else {"true": True, "false": False}.get(word, word) for word in words]
    return {"anyOf": [{"enum": offered}, text_like(any_case(words), f"one of {', '.join(words)}")]}
