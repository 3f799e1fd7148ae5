"""The keys that kinds of remote bring along, in a remote and in the two ends of a shovel.

What such a key means depends on the kind, which is known only once the remotes are resolved. So a section accepts the
keys of every kind and keeps them as written, and `read_options` reads them later.
"""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Final

from pydantic import create_model

from adapters.kinds import KINDS
from adapters.link.descriptor import Fault, RemoteKind
from adapters.link.keys import Duration, KeySpec, OneOf, Options, TextParser, ValueType, WholeNumber
from broker.model.topic_syntax import TopicSyntax
from gateway.routes.problems import BadValue, Findings, Position
from gateway.routes.schema import values
from gateway.routes.schema.fields import Many, Parsed, Section, describe, valid_name
from gateway.routes.schema.values import Headers, PlainText, Switch, address_template, template_in
from gateway.routes.yaml.tree import Scalar, YamlMap

_HEADER_NAME: Final = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_OWN_HEADERS: Final = ("connection", "content-length", "expect", "idempotency-key", "transfer-encoding", "upgrade")
_ANNOTATIONS: Final[Mapping[ValueType, object]] = {
    ValueType.NAME: Annotated[str, Parsed(lambda value: valid_name(value).text)],
    ValueType.SWITCH: Switch,
    ValueType.HTTP_HEADERS: Headers,
    ValueType.ADDRESS: PlainText,
    ValueType.ADDRESS_TEMPLATE: Annotated[str, Parsed(lambda value: address_template(value, is_path=False))],
    ValueType.PATH_TEMPLATE: Annotated[str, Parsed(lambda value: address_template(value, is_path=True))],
    ValueType.KEY_TEMPLATE: Annotated[str, Parsed(lambda value: template_in(TopicSyntax.KEY)(value).text)],
}
_sections: Final[dict[type[Options], type[Section]]] = {}  # made at first use
_known_keys: Final[dict[tuple[object, ...], tuple[str, ...]]] = {}  # by the section and the kinds


class KindSection(Section):
    """A section that also takes the keys of the kinds of remote."""

    role: ClassVar[str]  # `remote`, `from` or `to`

    @classmethod
    def options_of(cls, kind: RemoteKind) -> type[Options]:
        return {"remote": kind.remote_options, "from": kind.source_options, "to": kind.destination_options}[cls.role]

    @classmethod
    def kinds_by_key(cls) -> dict[str, list[RemoteKind]]:
        """Each key that some kind brings along, with the kinds that do."""
        found: dict[str, list[RemoteKind]] = {}
        for kind in KINDS:
            for name in cls.options_of(kind).declared():
                found.setdefault(name, []).append(kind)
        return found

    @classmethod
    def known_keys(cls) -> tuple[str, ...]:
        if (key := (cls, *KINDS)) not in _known_keys:
            _known_keys[key] = tuple(dict.fromkeys((*super().known_keys(), *cls.kinds_by_key())))
        return _known_keys[key]

    def implied_kinds(self) -> list[RemoteKind]:
        """Those that its own keys point to. This serves where the kind is not known, as with an unset variable."""
        by_key, shared = self.kinds_by_key(), type(self).model_fields
        return list({kind: None for name in self.written_keys if name not in shared for kind in by_key.get(name, ())})

    def read_options(self, kind: RemoteKind) -> Options:
        options = self.options_of(kind)
        if not (table := self.as_written(options.declared())).entries:
            return options()
        read = section_of(options).read(table, self.findings)
        return options(**{name: _plain(getattr(read, name), self.findings) for name in table.entries})

    def report(self, faults: Iterable[Fault]) -> bool:
        """Report what a descriptor found. Returns whether none of it is an error."""
        faults = list(faults)
        for fault in faults:
            tell = self.findings.warn if fault.is_warning else self.findings.error
            tell(self._place_of_fault(fault), fault.cause)
        return all(fault.is_warning for fault in faults)

    def _place_of_fault(self, fault: Fault) -> Position:
        for _, value in self.as_written([fault.key]).entries.values():
            if isinstance(value, YamlMap) and fault.entry in value.entries:
                return value.entries[fault.entry][0].place
            if fault.at_value:
                return value.place
        return self.place_of(fault.key)


def section_of(options: type[Options]) -> type[Section]:
    """The section that reads a kind's keys."""
    if options not in _sections:
        fields: dict[str, Any] = {
            name: (_annotation(each), describe(each.description, each.default, otherwise=each.otherwise))
            for name, each in options.declared().items()
        }
        _sections[options] = create_model(options.__name__, __base__=Section, **fields)
    return _sections[options]


def _annotation(declared: KeySpec) -> object:
    single: Any
    match declared.type:
        case ValueType() as known:
            single = _ANNOTATIONS[known]
        case WholeNumber(most):
            single = Annotated[int, values.whole_number(most=most)]
        case Duration(most):
            single = Annotated[float, values.seconds(most)]
        case OneOf(words, advice):
            single = Annotated[object, values.choice(words, advice)]
        case parser:
            single = Annotated[object, Parsed(partial(_parse_with, parser))]
    return Many[single] if declared.is_list else single


def _parse_with(parser: TextParser, value: Scalar) -> object:
    try:
        return parser(value.text.strip())
    except ValueError as error:
        raise BadValue(str(error).replace("{value}", value.shown)) from None


def _plain(value: object, findings: Findings) -> object:
    """A value as an `Options` class holds it."""
    if isinstance(value, dict):
        return _http_headers(value, findings)
    return tuple(value) if isinstance(value, list) else value


def _http_headers(headers: Mapping[Scalar, Scalar], findings: Findings) -> dict[str, str]:
    """No message quotes a name that is not valid, since it may be a whole header line."""
    seen = set()
    for name, value in headers.items():
        folded = name.text.lower()
        if not _HEADER_NAME.fullmatch(name.text):
            findings.error(name.place, "this is no header name; write `Name: value`, with a space after the colon")
        elif folded in _OWN_HEADERS:
            findings.error(name.place, f"the header {name.shown} is set by the link; leave it out")
        elif folded in seen:
            findings.error(name.place, f"the header {name.shown} is given twice; join its values with a comma")
        if not value.text.replace("\t", "").isprintable():
            findings.error(value.place, "a header cannot hold a line break or another control character")
        seen.add(folded)
    return {name.text: value.text for name, value in headers.items()}
