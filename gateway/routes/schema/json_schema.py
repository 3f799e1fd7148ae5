"""The JSON Schema of the route file, made from the loader's own sections and parsers."""

from collections.abc import Iterator
from typing import Any, Final

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from gateway.routes.problems import Position
from gateway.routes.schema.descriptions import describe
from gateway.routes.schema.fields import Section
from gateway.routes.schema.sections import FederationSection, RemoteSection, RouteFile, ShovelSection
from gateway.routes.schema.shapes import JsonSchema
from gateway.routes.yaml.tree import Items, name_at

# The loader asks for these as it resolves the sections.
_REQUIRED: Final[dict[type, list[str]]] = {
    ShovelSection: ["from", "to"],
    FederationSection: ["remote"],
    RemoteSection: ["url"],
}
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
        long_form = {
            "type": "object",
            "properties": {key: _described(section, key, value) for key, value in keys.items()},
            "additionalProperties": False,
        } | ({"required": _REQUIRED[section]} if section in _REQUIRED else {})
        short_forms = list(_short_forms(section, keys))
        return {"anyOf": [long_form, *short_forms]} if short_forms else long_form


def _described(section: type[Section], key: str, value: JsonSchema) -> JsonSchema:
    text = describe(section, key)
    return value | {"description": text} if text else value


def _short_forms(section: type[Section], keys: dict[str, JsonSchema]) -> Iterator[JsonSchema]:
    """Found by asking the section what a bare value would stand for."""
    words = ["", *(str(word).lower() for value in keys.values() for word in _choices(value))]
    meant = [key for key in dict.fromkeys(section.expand(name_at(_NOWHERE, word)) for word in words) if key]
    yield from (keys[key] for key in meant)
    if section.expand(Items(_NOWHERE, [])) not in (None, *meant):
        yield {"type": "array", "maxItems": 0}
    if section.may_be_blank:
        yield {"type": "null"}


def _choices(value: JsonSchema) -> list[object]:
    return [word for form in value.get("anyOf", ()) for word in form.get("enum", ())]
