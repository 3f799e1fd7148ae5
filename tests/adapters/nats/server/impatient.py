"""Runs a site with faults, whose limits on time and subscriptions are short enough to reach in a test."""

import runpy

from adapters.nats import subscriptions
from adapters.nats.server import connection
from adapters.transport import connection as transport

if __name__ == "__main__":
    transport.HANDSHAKE_SECONDS = 1.5
    connection.PING_SECONDS = 1.0
    subscriptions.STUCK_SECONDS = 1.0
    subscriptions.MAX_SUBSCRIPTIONS = 3
    runpy.run_module("tests.support.faults", run_name="__main__")
