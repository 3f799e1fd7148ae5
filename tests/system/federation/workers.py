"""A consumer whose room the test controls."""

import contextlib

from tests.support import amqp
from tests.support.wait import wait_until


class Worker:
    """Holds what it gets until told to finish it."""

    def __init__(self, channel, queue, prefetch):
        self.bodies, self._channel, self._last_tag = [], channel, 0
        channel.basic_qos(prefetch_count=prefetch)
        channel.basic_consume(queue, self._got)

    def wait_for(self, count, finishing=False):
        def has_them():
            self._channel.connection.process_data_events(0.02)
            if finishing:
                self.finish()
            return len(self.bodies) >= count

        wait_until(has_them, 40, f"{count} messages", show=lambda: self.bodies)
        return self.bodies

    def finish(self):
        if self._last_tag:
            self._channel.basic_ack(self._last_tag, multiple=True)
        self._last_tag = 0

    def _got(self, _channel, method, _properties, body):
        self.bodies.append(body)
        self._last_tag = method.delivery_tag


@contextlib.contextmanager
def worker(broker, queue, prefetch):
    with amqp.channel(broker) as channel:
        yield Worker(channel, queue, prefetch)
