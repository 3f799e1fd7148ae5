"""Resolves federation."""

from collections.abc import Iterator, Mapping
from typing import Final

from adapters.kinds import KINDS, kind_of
from adapters.link.descriptor import PATTERN_KEYS
from adapters.link.specs import Remote
from broker.model.settings import TOPIC_EXCHANGE, ExchangeType
from gateway.routes.model import Federation
from gateway.routes.problems import one_of
from gateway.routes.resolve.links import check_link_name, link_settings
from gateway.routes.resolve.names import DeclaredVhost, Names, link_names
from gateway.routes.resolve.topology import check_not_reserved, resolve_patterns
from gateway.routes.schema.sections import FederationSection
from gateway.routes.yaml.tree import Scalar

_FOR_AN_EXCHANGE: Final = ("remote_exchange", "max_hops", "buffer")


def resolve_federation(site: str, remotes: Mapping[str, Remote], names: Names) -> Iterator[Federation]:
    """Leaves out what is unusable, for a reason that is reported."""
    findings = names.findings
    for name, section, vhost in names.federation:
        links = link_names(name, section)
        for link in links.values():
            check_link_name(link, name.place, site, names)
        usable = _remotes(name, section, remotes, names)
        queue = _queue(section, names.vhosts[vhost], names) if section.has("queue") else None
        exchange = None if section.has("queue") else _exchange(name, section, names.vhosts[vhost], names)
        patterns = () if section.has("queue") else tuple(resolve_patterns(section, ExchangeType.TOPIC, findings))
        settings = link_settings(section, findings)
        if not (own_name := queue or exchange):
            continue
        other_name = section.remote_queue or section.remote_exchange
        for remote in usable:
            yield Federation(
                name=links[remote.name],
                vhost=vhost,
                remote=remote,
                direction=section.direction,
                exchange=exchange,
                queue=queue,
                remote_name=other_name.text if other_name else own_name,
                patterns=patterns,
                max_hops=section.max_hops,
                **settings,
            )


def _remotes(name: Scalar, section: FederationSection, remotes: Mapping[str, Remote], names: Names) -> list[Remote]:
    if section.lacks("remote"):
        names.findings.error(name.place, f"the federation {name.shown} needs a `remote`")
    usable: dict[str, Remote] = {}
    for written in section.remote:
        names.check_remote(written)
        if (remote := remotes.get(written.text)) is None:
            continue
        if not kind_of(remote).can_federate:
            able = one_of(kind.name for kind in KINDS if kind.can_federate)
            cause = f"federation needs a {able} remote; reach {written.shown} with a shovel"
            names.findings.error(written.place, cause)
        elif remote.name in usable:
            names.findings.error(written.place, f"the remote {written.shown} is listed twice")
        else:
            usable[remote.name] = remote
    return list(usable.values())


def _queue(section: FederationSection, vhost: DeclaredVhost, names: Names) -> str | None:
    findings = names.findings
    for key in filter(section.has, ("exchange", *PATTERN_KEYS)):
        findings.error(section.place_of(key), f"`{key}` cannot stand beside `queue`; give one of them")
    for key in filter(section.has, _FOR_AN_EXCHANGE):
        advice = "write `remote_queue`" if key == "remote_exchange" else "leave it out"
        findings.error(section.place_of(key), f"`{key}` is only for a federated exchange; {advice}")
    if section.remote_queue:
        check_not_reserved(section.remote_queue, findings)
    if (queue := section.queue) is None:
        return None
    check_not_reserved(queue, findings)
    names.check_not_a_buffer(queue)
    if queue.text in vhost.queues and vhost.queues[queue.text][1].single_consumer:
        cause = f"the queue {queue.shown} has `single_consumer`, which cannot hold across sites; use a shovel"
        findings.error(queue.place, cause)
    return queue.text


def _exchange(name: Scalar, section: FederationSection, vhost: DeclaredVhost, names: Names) -> str | None:
    if section.lacks("exchange", "queue", *PATTERN_KEYS):
        cause = f"the federation {name.shown} needs a `queue`, an `exchange`, or a `key`, `topic` or `subject`"
        names.findings.error(name.place, cause)
    elif section.has("remote_queue"):
        cause = "`remote_queue` is only for a federated queue; write `remote_exchange`"
        names.findings.error(section.place_of("remote_queue"), cause)
    if section.exchange:
        names.check_link_exchange(section.exchange, vhost, "federation")
        return section.exchange.text
    return TOPIC_EXCHANGE if not section.has("exchange") and any(map(section.has, PATTERN_KEYS)) else None
