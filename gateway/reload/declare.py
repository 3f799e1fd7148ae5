"""Applies a route file's exchanges, queues and bindings to the core."""

from broker.api import Broker
from gateway.routes.model import Routes


def declare(broker: Broker, routes: Routes) -> None:
    for vhost, declared in routes.vhosts.items():
        admin = broker.admin(vhost)
        for name, exchange in declared.exchanges.items():
            admin.declare_exchange_from_file(name, exchange)
        for name, queue in declared.queues.items():
            admin.declare_queue_from_file(name, queue)
        for name, stream in declared.streams.items():
            admin.declare_stream_from_file(name, stream)
        for binding in declared.bindings:
            admin.bind_from_file(binding)
