"""Loads that fill a site's memory with messages in flight, and leave them there. Each has its part of the ledger."""

import contextlib
import time

from tests.soak import clients, layout
from tests.soak.ledger import BETWEEN_SITES, TO_DEVICES, Outbox, Tally

_PATIENCE = 10


class _Surge:
    """`surge` may meet any other fault, so it gives up on a client that fails. `collect` is for a healed world."""

    def __init__(self, outbox, publisher, readers):
        self.outbox, self._publisher, self._readers = outbox, publisher, readers
        self.tallies = [tally for tally, _ in readers]

    @property
    def is_complete(self):
        return all(tally.is_complete for tally in self.tallies)

    def collect(self):
        """Every reader takes what waits for it, and leaves."""
        with contextlib.ExitStack() as connections:
            self._catch_up(connections)

    def _catch_up(self, connections):
        """Returns the readers that got through, still connected."""
        present = []
        for tally, make in self._readers:
            with contextlib.suppress(Exception):  # each library has its own
                client = _connected(make, connections)
                tally.disconnected()
                client.subscribe(0)
                while not tally.is_complete and _read(client, tally):
                    client.settle()
                    tally.settled()
                present.append((tally, client))
        return present

    def _publish(self, count):
        with contextlib.suppress(Exception), contextlib.ExitStack() as connections:
            _connected(self._publisher, connections).send(self.outbox.batch(count))
            self.outbox.confirm()


class Fleet(_Surge):
    """Devices with stored sessions, which vanish in the middle of a broadcast."""

    def __init__(self, port):
        outbox = Outbox("broadcast", False, layout.BROADCAST_BYTES)
        name = f"broadcast: mqtt to {layout.DEVICES} devices at hub"
        readers = [
            (Tally(name, TO_DEVICES, outbox), lambda n=n: clients.Device(port, "broadcast", _PATIENCE, n))
            for n in range(layout.DEVICES)
        ]
        super().__init__(outbox, lambda: clients.Mqtt(port, "broadcast", _PATIENCE), readers)

    def enrol(self):
        with contextlib.ExitStack() as connections:
            assert len(self._catch_up(connections)) == len(self._readers), "a device could not subscribe"

    def surge(self):
        """Half have read it and half have not. None acknowledges it, or says goodbye."""
        with contextlib.ExitStack() as connections:
            present = self._catch_up(connections)
            self._publish(1)
            for tally, client in present[::2]:
                with contextlib.suppress(Exception):
                    _read(client, tally)


class Flood(_Surge):
    """Large messages that many links copy toward queues which hold one each."""

    def __init__(self, source_port, destination_port):
        outbox = Outbox("flood", False, layout.FLOOD_BYTES)
        name = f"flood: mqtt by {len(layout.FLOOD_LINKS)} links to amqp at hub"
        readers = [
            (Tally(name, BETWEEN_SITES, outbox), lambda link=link: clients.Amqp(destination_port, link, _PATIENCE))
            for link in layout.FLOOD_LINKS
        ]
        super().__init__(outbox, lambda: clients.Mqtt(source_port, "flood", _PATIENCE), readers)

    def surge(self):
        self.collect()
        if self.is_complete:  # or a slow machine would fall ever further behind
            self._publish(layout.FLOOD_MESSAGES)


def _connected(make, connections):
    client = make()
    connections.callback(_close, client)
    client.connect()
    return client


def _close(client):
    with contextlib.suppress(Exception):
        client.cleanup.close()


def _read(client, tally):
    """Whether anything came in a few seconds."""
    deadline = time.monotonic() + 3
    while not (arrivals := client.take()) and time.monotonic() < deadline:
        pass
    for arrival in arrivals:
        tally.receive(arrival)
    return bool(arrivals)
