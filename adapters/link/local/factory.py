"""Chooses the kind of end that a link gets at this site."""

from adapters.link.local.federated import (
    FederatedExchangeDestination,
    FederatedExchangeSource,
    FederatedQueueDestination,
    FederatedQueueSource,
)
from adapters.link.local.queue import LocalDestination, LocalSource, PartitionDestination
from adapters.link.local.stream import LocalStreamDestination, LocalStreamSource
from adapters.link.specs import DestinationSpec, SourceSpec
from broker.api import Broker, LinkSession


def source_here(
    broker: Broker, session: LinkSession, spec: SourceSpec, site: str = "", same_store: bool = False
) -> LocalSource | LocalStreamSource:
    if spec.stream is not None:
        return LocalStreamSource(broker, session, spec, site, same_store)
    kind = LocalSource if spec.federating is None else FederatedQueueSource if spec.queue else FederatedExchangeSource
    return kind(broker, session, spec, site, same_store)


def destination_here(broker: Broker, session: LinkSession, spec: DestinationSpec, site: str = "") -> LocalDestination:
    if spec.stream is not None:
        return LocalStreamDestination(broker, session, spec, site)
    if spec.choose_queue is not None:
        return PartitionDestination(broker, session, spec, site)
    if spec.federating is None:
        return LocalDestination(broker, session, spec, site)
    kind = FederatedQueueDestination if spec.queue else FederatedExchangeDestination
    return kind(broker, session, spec, site)
