"""Applies a route file's exchanges, queues and bindings to the core."""

from broker.core import Broker
from gateway.routes.model import Routes


def declare(broker: Broker, routes: Routes) -> None:
    for vhost, declared in routes.vhosts.items():
        session = broker.connect_site(vhost)
        for name, exchange in declared.exchanges.items():
            session.pin_exchange(name, exchange)
        for name, queue in declared.queues.items():
            session.pin_queue(name, queue)
        for binding in declared.bindings:
            session.pin_binding(binding)
        session.close()
