"""AMQP clients for the store's tests."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pika

from tests.support.wait import wait_until

PROTOCOLS = ("amqp", "http")


def body_of(number, size=64):
    return (b"<%07d>" % number * (size // 9 + 1))[:size]


class Client:
    def __init__(self, site):
        self.connection = pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", site.port("amqp")))
        self.channel = self.connection.channel()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure is None:  # else the site may never answer
            with contextlib.suppress(pika.exceptions.AMQPError):
                self.connection.close()

    def publish(self, body, queue="q", message_id=None):
        self.channel.basic_publish("", queue, body, pika.BasicProperties(delivery_mode=2, message_id=message_id))

    def fill(self, numbers, size=64, queue="q"):
        """Returns once all are stored."""
        *others, last = numbers
        for number in others:
            self.publish(body_of(number, size), queue)
        self.channel.confirm_delivery()
        self.publish(body_of(last, size), queue)

    def depth(self, queue="q"):
        return self.channel.queue_declare(queue, passive=True).method.message_count

    def drain(self, queue="q", keep=lambda number: False):
        """The numbers of all that waits, each acknowledged unless it is to be kept."""
        numbers, deadline = [], time.monotonic() + 60
        self.channel.basic_qos(prefetch_count=200)
        for method, _, body in self.channel.consume(queue, inactivity_timeout=0.05):
            assert time.monotonic() < deadline, f"the queue is not empty after {len(numbers)} messages"
            if method is not None:
                numbers.append(int(body[1:8]))
                assert body == body_of(numbers[-1], len(body))
                if not keep(numbers[-1]):
                    self.channel.basic_ack(method.delivery_tag)
            elif not self.depth(queue) and not self.channel.get_waiting_message_count():
                break
        self.channel.cancel()
        return numbers


def drain(site, queue="q"):
    with Client(site) as client:
        return client.drain(queue)


def send(site, protocol, number, queue="q"):
    """Publish one message with an id. True if it was confirmed."""
    try:
        if protocol == "http":
            headers = {"Idempotency-Key": f"m{number}"}
            return site.http("POST", f"/v1/queues/{queue}", body_of(number), headers).status == 202
        with Client(site) as client:
            client.channel.confirm_delivery()
            client.publish(body_of(number), queue, f"m{number}")
            return True
    except (OSError, pika.exceptions.AMQPError):
        return False


def in_background(work, *arguments):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work, *arguments)
    pool.shutdown(wait=False)
    return future


def wait_for_blocked(site, reason):
    """With "" until publishers are not blocked."""
    wait_until(lambda: site.http("GET", "/readyz").json()["blocked"] == reason, 40, show=site.log)
