"""How STOMP's headers and reply addresses look from AMQP, and back."""

import pika
import pytest

from tests.adapters.stomp.server.clients import PATIENCE, unique
from tests.support import amqp

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")


@pytest.fixture
def channel(crossdock):
    with amqp.channel(crossdock) as opened:
        yield opened


def take(channel, queue):
    _, properties, body = next(channel.consume(queue, auto_ack=True, inactivity_timeout=PATIENCE))
    channel.cancel()
    return properties, body


def test_headers_become_properties_and_the_reply_returns(connect_here, channel):
    queue, client = unique(), connect_here()
    headers = {"content-type": "text/plain", "message-id": "m1", "persistent": "true", "priority": "3"}
    headers |= {"expiration": "60000", "timestamp": "17", "type": "t", "app-id": "a", "user-id": "guest"}
    client.send(queue, b"?", headers | {"correlation-id": "c1", "reply-to": "/temp-queue/mine", "mine": "a:b"})
    seen, _ = take(channel, queue)
    assert (seen.content_type, seen.message_id, seen.delivery_mode, seen.priority) == ("text/plain", "m1", 2, 3)
    assert (seen.expiration, seen.timestamp, seen.type, seen.app_id, seen.user_id) == ("60000", 17, "t", "a", "guest")
    assert seen.headers == {"mine": "a:b"}
    channel.basic_publish("", seen.reply_to, b"!", pika.BasicProperties(correlation_id=seen.correlation_id))
    reply = client.take()
    assert reply.headers.items() >= {"subscription": "/temp-queue/mine", "correlation-id": "c1"}.items()


def test_properties_become_headers_and_the_reply_returns(connect_here, channel):
    queue, answers, client = (
        unique(),
        channel.queue_declare(unique("a/b%"), exclusive=True).method.queue,
        connect_here(),
    )
    client.subscribe(queue)
    table = {"n": -1, "bytes": b"\xff", "lines": "a\nb", "nul": "a\0", "nested": {"k": [True]}, "destination": "mine"}
    sent = pika.BasicProperties(
        message_id="m1", delivery_mode=2, priority=3, expiration="60000", reply_to=answers, headers=table
    )
    channel.basic_publish("", queue, b"?", sent)
    headers = client.take().headers
    expected = {"amqp-message-id": "m1", "persistent": "true", "priority": "3", "expiration": "60000", "n": "-1"}
    expected |= {"bytes": "base64:/w==", "lines": "a\nb", "nul": "base64:YQA=", "nested": '{"k":[true]}'}
    assert headers.items() >= (expected | {"destination": f"/queue/{queue}", "x-original-destination": "mine"}).items()
    client.send(headers["reply-to"], b"!")
    assert take(channel, answers)[1] == b"!"


def test_queue_headers_are_the_same_as_queue_arguments(connect_here, channel):
    queue, client = unique(), connect_here()
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": 5, "x-max-length-bytes": 9000, "x-expires": 600_000}
    client.subscribe(queue, "client", {**arguments, "x-single-active-consumer": "true"})
    declared = channel.queue_declare(queue, durable=True, arguments={**arguments, "x-single-active-consumer": True})
    assert declared.method.consumer_count == 1
    client.send(queue)
    client.nack(client.take())
    assert client.take().headers["x-delivery-count"] == "1"
