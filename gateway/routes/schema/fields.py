"""Lets pydantic models read a `tree`.

A value that fails is reported where it stands and left at its default, and the model is still built. That way the
checks between sections run too, and one run reports everything.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, NoReturn, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import CoreSchema, PydanticUseDefault, core_schema

from gateway.routes.problems import BadValue, Findings, Position, closest, one_of, quote
from gateway.routes.schema import values
from gateway.routes.schema.addresses import NotKnown
from gateway.routes.schema.shapes import ANY_TEXT, JsonSchema, Shaped
from gateway.routes.yaml.syntax import FULL_WIDTH_CAUSE, FULL_WIDTH_COLON, IN_QUOTES
from gateway.routes.yaml.tree import Items, Node, Scalar, Table, name_at

Handler = Callable[[Any], Any]


class _Skipped(Exception):
    """The value is unusable, and the reason is already reported."""


def _findings(info: ValidationInfo) -> Findings:
    assert isinstance(info.context, Findings)
    return info.context


def _refuse(node: Node, info: ValidationInfo, cause: str) -> NoReturn:
    _findings(info).error(node.place, f"`{(info.field_name or '').rstrip('_')}`: {cause}")
    raise _Skipped


def _why_empty(value: Scalar) -> str:
    if value.swallowed_by:
        return f"the value is empty; if it starts with `{value.swallowed_by}`, {IN_QUOTES}"
    if value.typed:
        return f"the value is empty once {value.shown} is filled in"
    return "the value is empty"


def _why_not_a_mapping(node: Node, expected: str) -> str:
    if isinstance(node, Items):
        return f"expected {expected}, not a list"
    assert isinstance(node, Scalar)
    if not node.text:
        return f"the value is empty; expected {expected}"
    if FULL_WIDTH_COLON in node.typed:
        return f"expected {expected}; {FULL_WIDTH_CAUSE}"
    return f"expected {expected}" + ("; a colon needs a space after it" if ":" in node.typed.replace("://", "") else "")


@dataclass(frozen=True)
class Parsed:
    """Annotates a single value."""

    parse: values.Parser[Any]
    json_schema: Mapping[str, Any] = field(
        default_factory=lambda: ANY_TEXT, hash=False
    )  # unless the parser has a shape
    may_be_empty: bool = False  # as `""`
    reads_unknown: bool = False  # can check a value that has an unset variable in it

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.with_info_plain_validator_function(self._read)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchema:
        return deepcopy(dict(self.parse.shape if isinstance(self.parse, Shaped) else self.json_schema))

    def _read(self, node: Node, info: ValidationInfo) -> Any:
        if isinstance(node, Table):
            _refuse(node, info, f"expected one value, not a mapping; if it starts with `{{`, {IN_QUOTES}")
        if isinstance(node, Items):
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

    def _read(self, node: Node, handler: Handler, info: ValidationInfo) -> list[Any]:
        items = node.items if isinstance(node, Items) else [node]
        if not items and not self.may_be_empty:
            _refuse(node, info, "the list is empty")
        parsed = []
        for item in items:
            try:
                parsed += handler([item])
            except _Skipped:
                continue
        return parsed


@dataclass(frozen=True)
class ByName:
    """Annotates a mapping whose keys the user chooses."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        entries = core_schema.dict_schema(core_schema.any_schema(), handler.generate_schema(source.__args__[1]))
        return core_schema.with_info_wrap_validator_function(self._read, entries)

    def _read(self, node: Node, handler: Handler, info: ValidationInfo) -> dict[Scalar, Any]:
        if isinstance(node, Scalar) and not node.is_known:
            raise _Skipped
        if not isinstance(node, Table):
            _refuse(node, info, _why_not_a_mapping(node, "entries that each start with `name:`"))
        parsed: dict[Scalar, Any] = {}
        for name, value in node.entries.values():
            try:
                self._check_name(name, info)
                parsed |= handler({name: value})
            except _Skipped:
                continue
        return parsed

    def _check_name(self, name: Scalar, info: ValidationInfo) -> None:
        if not name.text:
            _refuse(name, info, "a name cannot be empty")
        try:
            values.name(name)
        except BadValue as error:
            _refuse(name, info, f"this name {error}")


@dataclass(frozen=True, slots=True)
class _Written:
    place: Position
    keys: Mapping[str, Position]  # also those that a misspelling was close to
    is_unreadable: bool = False


class Section(BaseModel):
    """A mapping with fixed keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True)

    short_form: ClassVar[str | None] = None  # the key that a bare value stands for
    may_be_blank: ClassVar[bool] = False
    holds_secrets: ClassVar[bool] = False
    advice: ClassVar[Mapping[str, str]] = {}  # for keys that people bring along from other brokers

    _written: _Written = PrivateAttr()

    @classmethod
    def read(cls, table: Table, findings: Findings) -> Self:
        return cls.model_validate(table, context=findings)

    @property
    def place(self) -> Position:
        return self._written.place

    def place_of(self, key: str) -> Position:
        return self._written.keys.get(key, self.place)

    def has(self, key: str) -> bool:
        """Whether the key is written, though its value may be unusable."""
        return key in self._written.keys

    def lacks(self, *keys: str) -> bool:
        """Whether all these keys are surely absent, so that saying so would not repeat another error."""
        return not self._written.is_unreadable and not any(map(self.has, keys))

    @classmethod
    def expand(cls, node: Scalar | Items) -> str | None:
        """The key that this bare value stands for."""
        return cls.short_form

    @model_validator(mode="wrap")
    @classmethod
    def _read_section(cls, node: Node, handler: Callable[[Any], Self], info: ValidationInfo) -> Self:
        findings = _findings(info)
        table = cls._as_table(node, findings)
        known = _keys_of(cls)
        given: dict[str, Node] = {}
        places: dict[str, Position] = {}
        for text, (key, value) in table.entries.items() if table else ():
            if text in known:
                given[text], places[text] = value, key.place
            elif meant := cls._refuse_key(key, value, findings):
                places.setdefault(meant, key.place)
        section = handler(given)
        section._written = _Written(node.place, places, is_unreadable=table is None)
        return section

    @field_validator("*", mode="wrap")
    @classmethod
    def _read_field(cls, node: Node, handler: Handler) -> Any:
        try:
            return handler(node)
        except _Skipped:
            raise PydanticUseDefault from None

    @classmethod
    def _as_table(cls, node: Node, findings: Findings) -> Table | None:
        if isinstance(node, Table):
            return node
        if isinstance(node, Scalar) and cls.may_be_blank and (node.is_blank or node.is_null):
            return Table(node.place, {})
        if key := cls.expand(node):
            return Table(node.place, {key: (name_at(node.place, key), node)})
        if isinstance(node, Items) or node.is_known:
            findings.error(node.place, _why_not_a_mapping(node, f"a mapping with {one_of(_keys_of(cls))}"))
        return None

    @classmethod
    def _refuse_key(cls, key: Scalar, value: Node, findings: Findings) -> str | None:
        """Report a key that cannot be used, and return the one that was meant."""
        known = _keys_of(cls)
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
