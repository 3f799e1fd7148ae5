"""RabbitMQ's definitions file, as its management API and `rabbitmqctl export_definitions` write it."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from broker.model.settings import DEFAULT_VHOST
from gateway.cli.importing.draft import Draft
from gateway.cli.terminal import CommandError
from gateway.routes.problems import did_you_mean, quote
from gateway.routes.yaml.syntax import CURLY_QUOTES, unseen_space_cause

JsonObject = dict[str, Any]


class InVhost(Struct, kw_only=True):
    vhost: str = DEFAULT_VHOST  # absent in the export of one vhost

    def called(self, noun: str, name: str) -> str:
        return f"{noun} {name}" + ("" if self.vhost == DEFAULT_VHOST else f" in vhost {self.vhost}")


class RabbitVhost(Struct):
    name: str
    limits: Any = None
    metadata: JsonObject = {}


class RabbitUser(Struct):
    name: str
    password_hash: str | None = None
    password: str | None = None
    hashing_algorithm: str | None = None
    tags: list[str] | str = []
    limits: Any = None


class RabbitPermission(InVhost):
    user: str
    configure: str
    write: str
    read: str


class RabbitTopicPermission(InVhost):
    user: str
    exchange: str
    write: str
    read: str


class RabbitExchange(InVhost):
    name: str
    type: str
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False
    arguments: JsonObject = {}


class RabbitQueue(InVhost):
    name: str
    type: str = ""
    durable: bool = True
    auto_delete: bool = False
    arguments: JsonObject = {}


class RabbitBinding(InVhost):
    source: str
    destination: str
    destination_type: str
    routing_key: str = ""
    arguments: JsonObject = {}


class Policy(InVhost):
    name: str
    pattern: str
    definition: JsonObject
    apply_to: str = field(default="all", name="apply-to")
    priority: int = 0


class Parameter(InVhost):
    name: str
    value: Any
    component: str = ""


class Definitions(Struct):
    vhosts: list[RabbitVhost] = []
    users: list[RabbitUser] = []
    permissions: list[RabbitPermission] = []
    topic_permissions: list[RabbitTopicPermission] = []
    exchanges: list[RabbitExchange] = []
    queues: list[RabbitQueue] = []
    bindings: list[RabbitBinding] = []
    policies: list[Policy] = []
    parameters: list[Parameter] = []
    global_parameters: list[Parameter] = []


_ABOUT_THE_EXPORT = re.compile(r"rabbit(mq)?_.*|product_.*|explanation|original_.*")
# Fields that say nothing about behaviour, or repeat another.
_IDLE_FIELDS = ("description", "tags", "default_queue_type", "properties_key")


def read_definitions(path: Path, text: str, draft: Draft) -> Definitions:
    try:
        raw = json.loads(text, object_pairs_hook=_without_repeats, parse_float=_whole_if_so)
        if not isinstance(raw, dict) or not raw.keys() & set(Definitions.__struct_fields__):
            raise CommandError("expected RabbitMQ's definitions, with keys such as `queues` and `exchanges`")
        for item in (item for items in raw.values() if isinstance(items, list) for item in items):
            # Old versions write an empty table as an empty list.
            if isinstance(item, dict) and item.get("arguments", {}) in ([], None):
                item["arguments"] = {}
        definitions = msgspec.convert(raw, Definitions, strict=False)
    except json.JSONDecodeError as error:
        raise CommandError(f"{path}:{error.lineno}:{error.colno}: {_why_not_json(error)}") from None
    except RecursionError:
        raise CommandError(f"{path}: the nesting is too deep") from None
    except (CommandError, msgspec.ValidationError, ValueError) as error:
        raise CommandError(f"{path}: {error}") from None
    _list_unknown(raw, definitions, draft)
    return definitions


def _whole_if_so(text: str) -> int | float:
    """Some tools write 12 as 12.0."""
    return int(number) if (number := float(text)).is_integer() else number


def as_number(value: Any) -> Any:
    """For a setting that takes a number, which a template may have put in quotes."""
    return int(value) if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,18}", value) else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> JsonObject:
    table: JsonObject = {}
    for key, value in pairs:
        if key in table:
            raise CommandError(f"the key {quote(key)} stands twice in one object")
        table[key] = value
    return table


def _why_not_json(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos :]
    if not rest.strip() or error.msg.startswith("Unterminated"):
        return "the JSON ends too soon; the file may be cut off"
    if rest[0] in CURLY_QUOTES + "'":
        return 'JSON needs straight double quotes (")'
    if rest.startswith("```"):
        return "this line is a Markdown code fence; remove it"
    if rest[0] in "/#":
        return "JSON has no comments; remove this one"
    if rest[0] in "]}" and error.doc[: error.pos].rstrip().endswith(","):
        return "JSON allows no comma before a closing bracket"
    if unseen := unseen_space_cause(rest[0]):
        return unseen.replace("YAML", "JSON")
    return f"this is not valid JSON: {error.msg[0].lower()}{error.msg[1:].removesuffix(' at')}"


def _list_unknown(raw: JsonObject, definitions: Definitions, draft: Draft) -> None:
    sections = Definitions.__struct_fields__
    for section, items in raw.items():
        if section in sections:
            for written, item in zip(items, getattr(definitions, section), strict=True):
                known = (*item.__struct_encode_fields__, *_IDLE_FIELDS)
                for key in (key for key in written if key not in known):
                    if key.strip().lower() in known:  # its default could put a permission in another vhost
                        raise CommandError(f"unknown field {quote(key)} under `{section}`{did_you_mean(key, known)}")
                    draft.omit(f"{section}, field {key}", "unknown")
        elif items and not _ABOUT_THE_EXPORT.fullmatch(section) and section not in (*_IDLE_FIELDS, "metadata"):
            draft.omit(f"section {section}", f"unknown{did_you_mean(section, sections)}")
