"""The JSON Schema of the route file, made from the loader's own sections and parsers."""

import re
from collections.abc import Iterator
from typing import Any, Final

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from adapters.kinds import KINDS
from gateway.routes.problems import Position
from gateway.routes.schema.fields import JsonSchema, KeyDescription, Section
from gateway.routes.schema.kind_keys import KindSection, section_of
from gateway.routes.schema.sections import RouteFile
from gateway.routes.yaml.tree import YamlList, name_at

_NOWHERE: Final = Position("")


def route_file_schema() -> JsonSchema:
    schema = RouteFile.model_json_schema(schema_generator=_Generator)
    return {"$schema": _Generator.schema_dialect, "title": "crossdock route file", **schema, "minProperties": 1}


class _Generator(GenerateJsonSchema):
    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchema:
        """None stands for a key that is absent. One that is written may not be empty."""
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchema:
        """A default is in the model's units, not as it would be written."""
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: JsonSchema, parent_key: str | None = None) -> JsonSchema:
        return value

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchema:
        section = schema["cls"]
        assert issubclass(section, Section)
        keys = super().model_schema(schema)["properties"]
        for value in keys.values():
            del value["description"], value["otherwise"]
        properties = {key: keys[key] | {"description": _plain(each)} for key, each in section.descriptions().items()}
        if issubclass(section, KindSection):
            _add_keys_of_kinds(section, properties)
        long_form: JsonSchema = {"type": "object", "properties": properties, "additionalProperties": False}
        if section.required:
            long_form["required"] = list(section.required)
        short_forms = list(_short_forms(section, keys))
        return {"anyOf": [long_form, *short_forms]} if short_forms else long_form


def _plain(key: KeyDescription) -> str:
    """A description with its default, and without the manual's links."""
    text = f"{key.meaning} Default: {key.default}." if key.default else key.meaning
    return re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", text).replace("Default: Required", "Required")


def _add_keys_of_kinds(section: type[KindSection], properties: dict[str, JsonSchema]) -> None:
    """An editor cannot tell a remote's kind, so a key that several have may take the form of any."""
    for kind in KINDS:
        own = section_of(section.options_of(kind))
        for key, value in own.model_json_schema(schema_generator=_Generator)["properties"].items():
            told = f"For {kind.noun}: {value.pop('description')}"
            if (other := properties.get(key)) is not None:
                told = f"{other.pop('description')} {told}"
                value = value if value == other else {"anyOf": [other, value]}
            properties[key] = value | {"description": told}


def _short_forms(section: type[Section], keys: dict[str, JsonSchema]) -> Iterator[JsonSchema]:
    """Found by asking the section what a bare value would stand for."""
    words = ["", *(str(word).lower() for value in keys.values() for word in _choices(value))]
    meant = [key for key in dict.fromkeys(section.expand(name_at(_NOWHERE, word)) for word in words) if key]
    yield from (keys[key] for key in meant)
    if section.expand(YamlList(_NOWHERE, [])) not in (None, *meant):
        yield {"type": "array", "maxItems": 0}
    if section.may_be_blank:
        yield {"type": "null"}


def _choices(value: JsonSchema) -> list[object]:
    return [word for form in value.get("anyOf", ()) for word in form.get("enum", ())]
