"""Applies a route file's exchanges, queues and bindings to the core."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from broker.api import Broker
from gateway.routes.model import Routes


def declare(broker: Broker, routes: Routes) -> None:
    for vhost, declared in routes.vhosts.items():
        session = broker.connect_site(vhost)
        for name, exchange in declared.exchanges.items():
            session.pin_exchange(name, exchange)
        for name, queue in declared.queues.items():
            session.pin_queue(name, queue)
        for name, stream in declared.streams.items():
            session.streams.pin(name, stream)
        for binding in declared.bindings:
            session.pin_binding(binding)
        session.close()


@contextmanager
def repinning(broker: Broker) -> Iterator[None]:
    """For a reload: in every vhost, what the block does not declare again is the route file's no more."""
    with ExitStack() as stack:
        for vhost in list(broker.vhosts):
            session = stack.enter_context(closing(broker.connect_site(vhost)))
            stack.enter_context(session.repinning())
        yield
