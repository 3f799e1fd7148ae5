"""Lets pydantic models read a `tree`.

A value that fails is reported where it stands and left at its default, and the model is still built. That way the
checks between sections run too, and one run reports everything.
"""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Final, Generic, NamedTuple, NoReturn, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import CoreSchema, PydanticUseDefault, core_schema

from gateway.routes.model import MAX_NAME_BYTES
from gateway.routes.problems import BadValue, Findings, Position, closest, one_of, quote
from gateway.routes.schema.addresses import NotKnown
from gateway.routes.yaml.syntax import FULL_WIDTH_CAUSE, FULL_WIDTH_COLON, IN_QUOTES
from gateway.routes.yaml.tree import Scalar, TreeNode, YamlList, YamlMap, name_at

T = TypeVar("T")
Handler = Callable[[Any], Any]
Parser = Callable[[Scalar], T]
JsonSchema = dict[str, Any]

# An editor takes `007` for a number and `no` for a switch, where the loader reads text.
_ANY_TEXT: Final[JsonSchema] = {"type": ["string", "number", "boolean"]}


class _Skipped(Exception):
    """The value is unusable, and the reason is already reported."""


def _findings(info: ValidationInfo) -> Findings:
    assert isinstance(info.context, Findings)
    return info.context


def _refuse(node: TreeNode, info: ValidationInfo, cause: str) -> NoReturn:
    _findings(info).error(node.place, f"`{(info.field_name or '').rstrip('_')}`: {cause}")
    raise _Skipped


def _why_empty(value: Scalar) -> str:
    if value.swallowed_by:
        return f"the value is empty; if it starts with `{value.swallowed_by}`, {IN_QUOTES}"
    if value.typed:
        return f"the value is empty once {value.shown} is filled in"
    return "the value is empty"


def _why_not_a_mapping(node: TreeNode, expected: str) -> str:
    if isinstance(node, YamlList):
        return f"expected {expected}, not a list"
    assert isinstance(node, Scalar)
    if not node.text:
        return f"the value is empty; expected {expected}"
    if FULL_WIDTH_COLON in node.typed:
        return f"expected {expected}; {FULL_WIDTH_CAUSE}"
    return f"expected {expected}" + ("; a colon needs a space after it" if ":" in node.typed.replace("://", "") else "")


def printable_text(value: Scalar) -> Scalar:
    if re.search(r"[\x00-\x1f\x7f-\x9f]", value.text):
        raise BadValue("cannot hold a line break, a tab or another control character")
    return value


def valid_name(value: Scalar) -> Scalar:
    if (length := len(printable_text(value).text.encode())) > MAX_NAME_BYTES:
        raise BadValue(f"is {length} bytes long, and the limit is {MAX_NAME_BYTES}")
    return value


def as_code(value: object) -> str:
    return f"`{value}`"


@dataclass(frozen=True)
class Parsed(Generic[T]):
    """Annotates a single value with its parser, which raises `BadValue` for what it cannot use."""

    parse: Parser[T]
    # What its text looks like, in JSON Schema. That may allow more than the parser does, but never less.
    shape: Mapping[str, Any] = field(default_factory=lambda: _ANY_TEXT, hash=False)
    spell: Callable[[Any], str] = as_code  # how the manual writes a value that it gave
    may_be_empty: bool = False  # as `""`
    reads_unknown: bool = False  # can check a value that has an unset variable in it

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.with_info_plain_validator_function(self._read)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchema:
        return deepcopy(dict(self.shape))

    def _read(self, node: TreeNode, info: ValidationInfo) -> Any:
        if isinstance(node, YamlMap):
            _refuse(node, info, f"expected one value, not a mapping; if it starts with `{{`, {IN_QUOTES}")
        if isinstance(node, YamlList):
            _refuse(node, info, f"expected one value, not a list; if it starts with `[`, {IN_QUOTES}")
        if not node.is_known and not self.reads_unknown:
            raise _Skipped
        if node.is_known and not node.text and not (self.may_be_empty and node.is_quoted and not node.typed):
            _refuse(node, info, _why_empty(node))
        try:
            parsed = self.parse(node)
        except BadValue as error:
            _refuse(node, info, str(error))
        except NotKnown:
            raise _Skipped from None
        if node.is_null:
            _findings(info).warn(
                node.place, f"this is read as text, not as an empty value; if you mean that, {IN_QUOTES}"
            )
        return parsed


@dataclass(frozen=True)
class OneOrMore:
    """Annotates a list, for which a single item may stand."""

    may_be_empty: bool = False

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.with_info_wrap_validator_function(self._read, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchema:
        as_list = handler(schema)
        return {"anyOf": [as_list["items"], as_list if self.may_be_empty else as_list | {"minItems": 1}]}

    def _read(self, node: TreeNode, handler: Handler, info: ValidationInfo) -> list[Any]:
        items = node.items if isinstance(node, YamlList) else [node]
        if not items and not self.may_be_empty:
            _refuse(node, info, "the list is empty")
        parsed = []
        for item in items:
            with suppress(_Skipped):
                parsed += handler([item])
        return parsed


@dataclass(frozen=True)
class ByName:
    """Annotates a mapping whose keys the user chooses."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        entries = core_schema.dict_schema(core_schema.any_schema(), handler.generate_schema(source.__args__[1]))
        return core_schema.with_info_wrap_validator_function(self._read, entries)

    def _read(self, node: TreeNode, handler: Handler, info: ValidationInfo) -> dict[Scalar, Any]:
        if isinstance(node, Scalar) and not node.is_known:
            raise _Skipped
        if not isinstance(node, YamlMap):
            _refuse(node, info, _why_not_a_mapping(node, "entries that each start with `name:`"))
        parsed: dict[Scalar, Any] = {}
        for name, value in node.entries.values():
            with suppress(_Skipped):
                self._check_name(name, info)
                parsed |= handler({name: value})
        return parsed

    def _check_name(self, name: Scalar, info: ValidationInfo) -> None:
        if not name.text:
            _refuse(name, info, "a name cannot be empty")
        try:
            valid_name(name)
        except BadValue as error:
            _refuse(name, info, f"this name {error}")


Many = Annotated[list[T], OneOrMore()]
AnyNumberOf = Annotated[list[T], OneOrMore(may_be_empty=True)]
Named = Annotated[dict[Scalar, T], ByName()]


def describe(description: str, default: object = None, *, otherwise: str = "", alias: str | None = None) -> Any:
    """A field of a `Section`. The editor schema and the manual's tables are made from these.

    The description is Markdown, with links that are relative to docs/. `otherwise` says in words what holds without
    the key, where the default is no value that one could write.
    """
    return Field(default, description=description, alias=alias, json_schema_extra={"otherwise": otherwise})


class KeyDescription(NamedTuple):
    """What the editor schema and the manual say of a key, in Markdown."""

    meaning: str
    default: str


def _description_of(info: FieldInfo) -> KeyDescription:
    assert isinstance(info.json_schema_extra, dict)
    default = str(info.json_schema_extra["otherwise"])
    if not default and info.default not in (None, "", [], {}):
        spell = next((each.spell for each in info.metadata if isinstance(each, Parsed)), as_code)
        default = as_code(f"[{', '.join(info.default)}]") if isinstance(info.default, list) else spell(info.default)
    return KeyDescription(info.description or "", default)


@dataclass(frozen=True, slots=True)
class _Written:
    place: Position
    findings: Findings
    keys: Mapping[str, Position]  # also those that a misspelling was close to
    entries: Mapping[str, tuple[Scalar, TreeNode]]  # each known key and its value, as they stand in the file
    is_unreadable: bool = False


class Section(BaseModel):
    """A mapping with fixed keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True, defer_build=True)

    short_form: ClassVar[str | None] = None  # the key that a bare value stands for
    may_be_blank: ClassVar[bool] = False
    holds_secrets: ClassVar[bool] = False
    required: ClassVar[tuple[str, ...]] = ()  # for the editor schema; the loader asks for them as it resolves
    advice: ClassVar[Mapping[str, str]] = {}  # for keys that people bring along from other brokers

    # One of pydantic's private attributes takes so long to read that it would slow a large file by a third.
    __slots__ = ("_written",)
    if TYPE_CHECKING:
        _written: _Written

    @classmethod
    def read(cls, table: YamlMap, findings: Findings) -> Self:
        return cls.model_validate(table, context=findings)

    @classmethod
    def descriptions(cls) -> dict[str, KeyDescription]:
        found = {info.alias or name: _description_of(info) for name, info in cls.model_fields.items()}
        return found | {name: found[name]._replace(default="Required") for name in cls.required}

    @classmethod
    def known_keys(cls) -> tuple[str, ...]:
        """Those of its fields, and any that a subclass leaves to be read later."""
        return _keys_of(cls)

    def as_written(self, keys: Collection[str]) -> YamlMap:
        return YamlMap(self.place, {text: entry for text, entry in self._written.entries.items() if text in keys})

    def without(self, keys: Collection[str]) -> Self:
        """As if those of its fields were not written."""
        if not (hidden := [name for name in keys if name in _keys_of(type(self))]):
            return self
        copy = self.model_copy(update={name: type(self).model_fields[name].default for name in hidden})
        places = {text: place for text, place in self._written.keys.items() if text not in hidden}
        object.__setattr__(copy, "_written", replace(self._written, keys=places))
        return copy

    @property
    def place(self) -> Position:
        return self._written.place

    @property
    def findings(self) -> Findings:
        return self._written.findings

    @property
    def written_keys(self) -> Collection[str]:
        return self._written.keys

    def place_of(self, key: str) -> Position:
        return self._written.keys.get(key, self.place)

    def error(self, cause: str, key: str = "") -> None:
        """Report it at this key, or else at the section."""
        self._written.findings.error(self.place_of(key), cause)

    def warn(self, cause: str, key: str = "") -> None:
        self._written.findings.warn(self.place_of(key), cause)

    def has(self, key: str) -> bool:
        """Whether the key is written, though its value may be unusable."""
        return key in self._written.keys

    def lacks(self, *keys: str) -> bool:
        """Whether all these keys are surely absent, so that saying so would not repeat another error."""
        return not self._written.is_unreadable and not any(map(self.has, keys))

    @classmethod
    def expand(cls, node: Scalar | YamlList) -> str | None:
        """The key that this bare value stands for."""
        return cls.short_form

    @model_validator(mode="wrap")
    @classmethod
    def _read_section(cls, node: TreeNode, handler: Callable[[Any], Self], info: ValidationInfo) -> Self:
        findings = _findings(info)
        table = cls._as_table(node, findings)
        known = cls.known_keys()
        entries: dict[str, tuple[Scalar, TreeNode]] = {}
        places: dict[str, Position] = {}
        for text, (key, value) in table.entries.items() if table else ():
            if text in known:
                entries[text], places[text] = (key, value), key.place
            elif meant := cls._refuse_key(key, value, findings):
                places.setdefault(meant, key.place)
        section = handler({text: value for text, (_, value) in entries.items() if text in _keys_of(cls)})
        object.__setattr__(section, "_written", _Written(node.place, findings, places, entries, table is None))
        return section

    @field_validator("*", mode="wrap")
    @classmethod
    def _read_field(cls, node: TreeNode, handler: Handler) -> Any:
        try:
            return handler(node)
        except _Skipped:
            raise PydanticUseDefault from None

    @classmethod
    def _as_table(cls, node: TreeNode, findings: Findings) -> YamlMap | None:
        if isinstance(node, YamlMap):
            return node
        if isinstance(node, Scalar) and cls.may_be_blank and (node.is_blank or node.is_null):
            return YamlMap(node.place, {})
        if key := cls.expand(node):
            return YamlMap(node.place, {key: (name_at(node.place, key), node)})
        if isinstance(node, YamlList) or node.is_known:
            findings.error(node.place, _why_not_a_mapping(node, f"a mapping with {one_of(cls.known_keys())}"))
        return None

    @classmethod
    def _refuse_key(cls, key: Scalar, value: TreeNode, findings: Findings) -> str | None:
        """Report a key that cannot be used, and return the one that was meant."""
        known = cls.known_keys()
        if advice := cls.advice.get(key.text):
            findings.error(key.place, f"unknown key {key.shown}; {advice}")
            return None
        # What follows a colon, a space or `=` is a value that lost its way, and may be a password.
        word = key.text.replace("=", ":").replace(" ", ":").partition(":")[0]
        meant = closest(word, known)
        if word != key.text and word == meant:
            cause = f"`{word}` needs a colon and then a space before its value"
        elif cls.holds_secrets and isinstance(value, Scalar) and value.is_blank:
            cause = f"a key without a value; if it is part of a value that holds a comma, {IN_QUOTES}"
        else:
            hint = f"did you mean `{meant}`?" if meant else f"expected {one_of(known)}"
            cause = f"unknown key {quote(word if word == key.text else word + '...')}; {hint}"
        findings.error(key.place, cause)
        return meant


@cache
def _keys_of(section: type[Section]) -> tuple[str, ...]:
    return tuple(info.alias or name for name, info in section.model_fields.items())
