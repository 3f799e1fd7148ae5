"""Runs a site with faults, whose limits on time and subscriptions are short enough to reach in a test."""

import runpy

from adapters.nats import connection, subscriber
from adapters.transport import connection

if __name__ == "__main__":
    connection.HANDSHAKE_SECONDS = 1.5
    connection.PING_SECONDS = 1.0
    subscriber.STUCK_SECONDS = 1.0
    subscriber.MAX_SUBSCRIPTIONS = 3
    runpy.run_module("tests.support.faults", run_name="__main__")
