"""Patterns in their three syntaxes, and templates."""

import re
from dataclasses import dataclass
from typing import Final

from adapters.link.keys import Address
from broker.model.topic_syntax import TopicSyntax, to_key_pattern, wildcards
from gateway.routes.model import MAX_NAME_BYTES, Pattern, Template
from gateway.routes.problems import BadValue, quote
from gateway.routes.schema import values
from gateway.routes.template import check_address, check_template
from gateway.routes.yaml.tree import Scalar

_ONE_LEVEL: Final = ("*", "+")
_THE_REST: Final = ("#", ">")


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


def address_template(*, is_path: bool) -> values.Parser[str]:
    def parse(value: Scalar) -> str:
        check_address(Address(values.printable_text(value).text, is_path))
        return value.text

    return parse


def pattern_in(syntax: TopicSyntax) -> values.Parser[WrittenPattern]:
    def parse(value: Scalar) -> WrittenPattern:
        text = values.name(value).text
        if fault := _fault(text, syntax):
            raise BadValue(f"{value.shown} {fault}{_offers(text, syntax) if text == value.typed else ''}")
        binding_key = to_key_pattern(text.encode(), syntax)
        if len(binding_key) > MAX_NAME_BYTES:
            raise BadValue(f"as a key, the pattern is longer than the limit of {MAX_NAME_BYTES} bytes")
        return WrittenPattern(value, Pattern(text, syntax, binding_key))

    return parse


def template_in(syntax: TopicSyntax) -> values.Parser[Template]:
    def parse(value: Scalar) -> Template:
        template = Template(values.printable_text(value).text, syntax)
        check_template(template, may_quote=template.text == value.typed)
        return template

    return parse
