"""From RabbitMQ's definitions to a draft."""

import re
from pathlib import Path

from broker.model.settings import DEFAULT_VHOST
from gateway.cli.importing.draft import Draft
from gateway.cli.importing.rabbitmq.definitions import read_definitions
from gateway.cli.importing.rabbitmq.links import LinkImporter
from gateway.cli.importing.rabbitmq.topology import TopologyImporter
from gateway.cli.importing.rabbitmq.users import add_users

_READ_ELSEWHERE = ("shovel", "federation-upstream", "federation-upstream-set", "operator_policy")


def from_rabbitmq(path: Path, text: str) -> Draft:
    draft = Draft()
    definitions = read_definitions(path, text, draft)
    for parameter in definitions.global_parameters:
        if parameter.name == "cluster_name" and (name := re.sub(r"[^\w-]+", "-", str(parameter.value), flags=re.A)):
            draft.document["site"] = name[:64]
        elif parameter.value and parameter.name != "internal_cluster_id":
            draft.omit(f"global parameter {parameter.name}", "there is no such setting")
    for parameter in definitions.parameters:
        if parameter.component not in _READ_ELSEWHERE:
            draft.omit(parameter.called(parameter.component or "parameter", parameter.name), "there is no such setting")
    for vhost in definitions.vhosts:
        if vhost.name != DEFAULT_VHOST:
            draft.section("vhosts").setdefault(vhost.name, {})
        if vhost.limits:
            draft.omit(f"vhost {vhost.name}, limits", "a vhost has none of its own; see `limits`")
        if vhost.metadata.get("default_queue_type") == "quorum":
            draft.omit(f"vhost {vhost.name}, default_queue_type", "queues that clients declare are classic by default")
    topology = TopologyImporter(definitions, draft)
    topology.add_all()
    LinkImporter(definitions, draft).add_all(topology.federated)
    add_users(definitions, draft)
    draft.omit("listeners and TLS", "definitions hold none; until you add `listen`, the site serves loopback only")
    return draft
