"""The types of value that many keys share: durations, sizes, numbers, choices, patterns and templates."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from fractions import Fraction
from typing import Annotated, Any, Final, TypeVar

from adapters.link.keys import Address
from broker.model.settings import Rate
from broker.model.stream_settings import Start, StartAt
from broker.model.topic_syntax import TopicSyntax, to_key_pattern, wildcards
from gateway.routes import units
from gateway.routes.model import MAX_NAME_BYTES, Pattern, Template
from gateway.routes.problems import BadValue, did_you_mean, one_of, quote
from gateway.routes.schema.fields import JsonSchema, Named, Parsed, Parser, as_code, printable_text, valid_name
from gateway.routes.template import check_address, check_template
from gateway.routes.units import MILLISECONDS
from gateway.routes.yaml.tree import Scalar

T = TypeVar("T")

_VARIABLE: Final = r"\$\{"

_NUMBER: Final = r"[0-9]{1,20}(?:\.[0-9]{1,9})?"
_DURATION_PART: Final = re.compile(rf"({_NUMBER}) ?(ms|[dhms]) ?")
_LONGEST_MS: Final = 36_500 * MILLISECONDS["d"]
_BYTES: Final = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_LARGEST: Final = 1 << 53  # exact in JSON and in the store
_ONE_LEVEL: Final = ("*", "+")
_THE_REST: Final = ("#", ">")

SWITCH: Final = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}


def shaped(shape: JsonSchema, spell: Callable[[Any], str] = as_code) -> Callable[[Parser[T]], Parsed[T]]:
    return lambda parse: Parsed(parse, shape, spell)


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


def duration(*, may_be_zero: bool = False, most: int = _LONGEST_MS) -> Parsed[int]:
    """In milliseconds."""

    shape = text_like(f"(?:{_NUMBER} ?(?:{any_case(MILLISECONDS)}) ?)+", "a duration such as 500ms, 30s or 1h30m")

    def parse(value: Scalar) -> int:
        text = value.text.strip()
        if re.fullmatch(_NUMBER, text):
            raise BadValue(f"{value.shown} has no unit; add `ms`, `s`, `m`, `h` or `d`, as in `30s`")
        if re.search(r"M(?![sS])", text):
            raise BadValue(f"`M` in {value.shown} could be minutes or months; write `m` for minutes")
        parts = _DURATION_PART.findall(text.lower())
        scales = [MILLISECONDS[unit] for _, unit in parts]
        if not parts or _DURATION_PART.sub("", text.lower()) or scales != sorted(set(scales), reverse=True):
            raise BadValue(f"{value.shown} is not a duration such as `500ms`, `30s`, `5m`, `1h30m` or `7d`")
        total = sum(Fraction(number) * MILLISECONDS[unit] for number, unit in parts)
        if total != int(total):
            raise BadValue(f"{value.shown} is not a whole number of milliseconds")
        if total == 0 and not may_be_zero:
            raise BadValue("must be longer than zero")
        if total > most:
            raise BadValue(f"must be at most {units.duration(most)}")
        return int(total)

    return Parsed(parse, shape, units.duration)


def seconds(most: int) -> Parsed[float]:
    """A duration that may be zero, in seconds."""
    exact = duration(may_be_zero=True, most=most * 1000)
    return Parsed(lambda value: exact.parse(value) / 1000, exact.shape, lambda time: exact.spell(round(time * 1000)))


def size(least: int = 1, most: int = _LARGEST) -> Parsed[int]:
    """In bytes."""
    shape = text_like(f"{_NUMBER} ?(?:{any_case(_BYTES)})", "a size such as 4096, 64KiB or 10MB", "integer")

    def parse(value: Scalar) -> int:
        found = re.fullmatch(rf"({_NUMBER}) ?([a-z]*)", value.text.strip().lower())
        if not found or found[2] not in _BYTES or ("." in found[1] and _BYTES[found[2]] == 1):
            raise BadValue(f"{value.shown} is not a size such as `4096`, `64KiB`, `10MB` or `1GiB`")
        total = int(Fraction(found[1]) * _BYTES[found[2]])
        if total < least:
            raise BadValue(f"must be at least {units.exact_size(least)}")
        if total > most:
            raise BadValue(f"must be at most {units.exact_size(most)}")
        return total

    return Parsed(parse, shape | {"minimum": least, "maximum": most}, units.exact_size)


def whole_number(least: int = 1, most: int = _LARGEST) -> Parsed[int]:
    @shaped(text_like("-?[0-9]+", "a whole number", "integer") | {"minimum": least, "maximum": most}, str)
    def parse(value: Scalar) -> int:
        if not re.fullmatch(r"-?[0-9]{1,30}", value.text.strip()):
            raise BadValue(f"{value.shown} is not a whole number; write digits only")
        number = int(value.text.strip())
        if not least <= number <= most:
            raise BadValue(f"must be at least {least}" if number < least else f"must be at most {most}")
        return number

    return parse


@shaped(text_like(f"{_NUMBER} ?(?:{any_case(_BYTES)}) ?/ ?[smhdSMHD]", "a rate such as 500/s or 64KiB/s"))
def rate(value: Scalar) -> Rate:
    found = re.fullmatch(rf"({_NUMBER}) ?([a-z]*) ?/ ?([smhd])", value.text.strip().lower())
    if not found or found[2] not in _BYTES:
        raise BadValue(f"{value.shown} is not a rate such as `500/s`, `20/m` or `64KiB/s`")
    if not (amount := Fraction(found[1]) * _BYTES[found[2]]):
        raise BadValue("must be more than zero; to move nothing, write `paused: true` in the shovel")
    return Rate(float(amount * 1000 / MILLISECONDS[found[3]]), counts_bytes=bool(found[2]))


def start(value: Scalar) -> Start:
    text = value.text.strip()
    if text.lower() in ("first", "last", "next"):
        return Start(StartAt(text.lower()))
    if re.fullmatch(r"[0-9]+", text):
        return Start(StartAt.SEQUENCE, whole_number(least=0).parse(value))
    if re.match(r"[0-9]{4}-", text):
        return Start.from_ms(StartAt.TIME, _timestamp(value))
    if _DURATION_PART.match(text.lower()):
        return Start(StartAt.AGO, duration().parse(value))
    raise BadValue(
        f"{value.shown} is not `first`, `last`, `next`, a sequence number, a time such as `2030-01-31T08:00:00Z` "
        f"or a duration such as `2h`{did_you_mean(text, ('first', 'last', 'next'))}"
    )


def _timestamp(value: Scalar) -> int:
    try:
        moment = datetime.fromisoformat(value.text.strip().upper())
    except ValueError:
        raise BadValue(f"{value.shown} is not a time such as `2030-01-31T08:00:00Z`") from None
    if moment.tzinfo is None:
        raise BadValue(f"{value.shown} has no time zone; write it as in `2030-01-31T08:00:00Z` or `...T09:00:00+01:00`")
    if moment.timestamp() < 0:
        raise BadValue("must not be before 1970; write `first` for the start of the stream")
    return round(moment.timestamp() * 1000)


def choice(choices: Mapping[str, T], advice: Mapping[str, str] | None = None) -> Parsed[T]:
    """`advice` has the error for a word that people are likely to try."""

    def parse(value: Scalar) -> T:
        word = value.text.strip().lower()
        if advice and word in advice:
            raise BadValue(advice[word])
        if word not in choices:
            raise BadValue(f"{value.shown} is not one of {one_of(choices)}{did_you_mean(word, choices)}")
        return choices[word]

    return Parsed(
        parse, one_of_words(choices), lambda meant: next(f"`{word}`" for word in choices if choices[word] == meant)
    )


def member(*members: Enum) -> Parsed[Enum]:
    return choice({member.value: member for member in members})


@shaped(text_like("[A-Za-z0-9_-]+", "letters, digits, - and _", "number", "boolean"))
def site_name(value: Scalar) -> Scalar:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", value.text):
        raise BadValue(f"{value.shown} may hold only ASCII letters, digits, `-` and `_`")
    return valid_name(value)


@shaped(text_like(f"{any_case(('id', 'key', 'site'))}|{any_case(['header'])}:.+", "id, key, site or header:NAME"))
def dedup_part(value: Scalar) -> str:
    kind, colon, header = printable_text(value).text.strip().partition(":")
    if kind.lower() == "header" and header.strip():
        return f"header:{header.strip()}"
    if not colon and kind.lower() in ("id", "key", "site"):
        return kind.lower()
    choices = ("id", "key", "site", "header:NAME")
    raise BadValue(f"{value.shown} is not one of {one_of(choices)}{did_you_mean(kind, choices)}")


_PARTITION_FORMS: Final = rf"{any_case(['key', 'id'])}|\{{[1-9][0-9]?\}}|{any_case(['header'])}:\S.*"
_PARTITION_EXPECTED: Final = '`key`, `id`, `header:NAME`, or what a wildcard matched, such as `"{1}"`'


@shaped(text_like(_PARTITION_FORMS, _PARTITION_EXPECTED))
def partition_by(value: Scalar) -> str:
    text = value.text.strip()
    if not re.fullmatch(_PARTITION_FORMS, text):
        raise BadValue(f"expected {_PARTITION_EXPECTED}, not {value.shown}")
    kind, colon, header = text.partition(":")
    return kind.lower() + colon + header


@dataclass(frozen=True, slots=True)
class WrittenPattern:
    """A pattern, with the value in the file that gives it."""

    value: Scalar
    pattern: Pattern


def _grammar(syntax: TopicSyntax) -> tuple[str, str, str]:
    """The separator, and the wildcards for one level and for the rest."""
    one, rest = wildcards(syntax)
    return "/" if syntax is TopicSyntax.TOPIC else ".", one.decode(), rest.decode()


def _fault(text: str, syntax: TopicSyntax) -> str | None:
    separator, one, rest = _grammar(syntax)
    levels = text.split(separator)
    if any(level not in (one, rest) and {*_ONE_LEVEL, *_THE_REST} & {*re.split("[./]", level)} for level in levels):
        return f"has a wildcard in another spelling (a {syntax.value} uses `{separator}`, `{one}` and `{rest}`)"
    if syntax is not TopicSyntax.KEY and rest in levels[:-1]:
        return f"has `{rest}` before its last level, which only a `key` allows, as `#`"
    if syntax is TopicSyntax.TOPIC and any(len(level) > 1 and re.search("[+#]", level) for level in levels):
        return "has a wildcard that is not a whole level"
    if syntax is TopicSyntax.SUBJECT and ("" in levels or " " in text):
        return "has a space or an empty level"
    return None


def _offers(text: str, syntax: TopicSyntax) -> str:
    """The pattern rewritten in this syntax, and the syntax in which it is right as it stands."""
    separator, one, rest = _grammar(syntax)
    levels = text.split("/" if "/" in text else ".")
    rewritten = separator.join(one if word in _ONE_LEVEL else rest if word in _THE_REST else word for word in levels)
    offers = [] if _fault(rewritten, syntax) else [f"{syntax.value}: {rewritten}"]
    offers += [
        f"{other.value}: {text}" for other in TopicSyntax if not _fault(text, other) and _has_wildcard(text, other)
    ][:1]
    return f"; did you mean {' or '.join(map(quote, offers))}?" if offers else ""


def _has_wildcard(text: str, syntax: TopicSyntax) -> bool:
    separator, one, rest = _grammar(syntax)
    return not {one, rest}.isdisjoint(text.split(separator))


def has_wildcard_within_level(pattern: Pattern) -> bool:
    """As in `sensor*`, which looks like a glob but matches only itself."""
    return any(len(level) > 1 and "*" in level for level in pattern.text.split(_grammar(pattern.syntax)[0]))


def address_template(value: Scalar, *, is_path: bool) -> str:
    check_address(Address(printable_text(value).text, is_path))
    return value.text


def pattern_in(syntax: TopicSyntax) -> Parser[WrittenPattern]:
    def parse(value: Scalar) -> WrittenPattern:
        text = valid_name(value).text
        if fault := _fault(text, syntax):
            raise BadValue(f"{value.shown} {fault}{_offers(text, syntax) if text == value.typed else ''}")
        binding_key = to_key_pattern(text.encode(), syntax)
        if len(binding_key) > MAX_NAME_BYTES:
            raise BadValue(f"as a key, the pattern is longer than the limit of {MAX_NAME_BYTES} bytes")
        return WrittenPattern(value, Pattern(text, syntax, binding_key))

    return parse


def template_in(syntax: TopicSyntax) -> Parser[Template]:
    def parse(value: Scalar) -> Template:
        template = Template(printable_text(value).text, syntax)
        check_template(template, may_quote=template.text == value.typed)
        return template

    return parse


Text = Annotated[Scalar, Parsed(printable_text)]
PlainText = Annotated[str, Parsed(lambda value: printable_text(value).text)]
Secret = Annotated[Scalar, Parsed(lambda value: value)]
Name = Annotated[Scalar, Parsed(valid_name)]
ExchangeName = Annotated[Scalar, Parsed(valid_name, may_be_empty=True)]
Headers = Named[Annotated[Scalar, Parsed(lambda value: value, may_be_empty=True)]]
Switch = Annotated[bool, choice(SWITCH)]
Count = Annotated[int, whole_number()]
Size = Annotated[int, size()]
Milliseconds = Annotated[int, duration()]
PerSecond = Annotated[Rate, rate]
