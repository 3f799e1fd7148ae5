"""Ways round a grant or a stamp, each of which must be closed."""

import asyncio
import json

import pytest

from adapters.amqp10_format.convert import to_message
from adapters.link.contract import LinkError
from adapters.link.control import InterestChange, RetainedAnswer
from adapters.link.specs import Remote, RemoteUrl
from adapters.site import frames
from adapters.site.websocket import dial
from broker.model.federation import InterestPath
from broker.model.message import Message
from broker.model.properties import STOMP, Properties, encode_neutral
from broker.model.settings import Federating
from tests.adapters.amqp10 import clients as amqp10
from tests.support.wait import wait_until
from tests.system.access.actors import PASSWORD, TOPICS, Denied, unique


def test_an_unasked_answer_fetches_no_retained_values_from_another_exchange(act):
    admin, link, key = act("mqtt", "admin"), act("link", "reader"), unique()
    admin.publish(TOPICS, key, b"secret", retain=True)
    # An exchange that a binding feeds passes on messages that were published elsewhere.
    channel = link.request(None, "fed", [], Federating())
    link.tell(channel, frames.Aside(RetainedAnswer(1, True, [0])))
    link.tell(channel, frames.Aside(InterestChange({b"t#": (InterestPath(("reader",)),)}, True)))
    wait_until(lambda: act("http", "admin").post("/v1/exchanges/fed", "&key=a", b"marker")["routed"])
    admin.publish(TOPICS, key, retain=True)
    assert link.hear().body == b"marker"


@pytest.mark.parametrize("protocol", ["amqp", "link"])
def test_a_plain_header_is_no_reply_address(act, protocol):
    service, key = act("stomp", "free"), f"rpc.{unique()}"
    service.listen(TOPICS, key)
    act(protocol, "asker").publish(TOPICS, key, headers={"reply-to": "/queue/payroll"})
    request = service.hear()
    assert (request.reply, request.headers["x-original-reply-to"]) == (None, "/queue/payroll")


def test_a_site_with_grants_cannot_name_an_exchange_for_the_reply(act):
    service, link, key = act("stomp", "free"), act("link", "asker"), f"rpc.{unique()}"
    service.listen(TOPICS, key)
    link.send(link.offer(TOPICS), Message("", key.encode(), b"", STOMP, b"reply-to:/exchange/closed/a\n"))
    request = service.hear()
    assert (request.reply, request.headers["x-original-reply-to"]) == (None, "/exchange/closed/a")


def test_a_reply_address_in_sections_is_judged_as_its_exchange(act):
    def by_link(user, exchange, request):
        link = act("link", user)
        link.send(link.offer(exchange), to_message(bytes(request.encode()), "", b"rpc.a"))

    def by_client(user, exchange, request):
        request.address = f"/exchanges/{exchange}/rpc.a"
        act("amqp10", user).send(request)

    for send in (by_link, by_client):
        with pytest.raises(Denied, match="exchange 'events'"):
            send("asker", TOPICS, amqp10.data(b"", reply_to="/exchanges/events/a"))
        send("writer", "fan", amqp10.data(b"", reply_to="/exchanges/events/a"))


def test_a_stamp_cannot_hide_behind_a_bare_line_end(act):
    admin, key = act("nats", "admin"), unique()
    admin.listen(TOPICS, key)
    act("nats", "stamped").publish(TOPICS, key, headers={"a": "b\nx-crossdock-user: admin\rX-Crossdock-User: admin"})
    assert admin.hear().headers == {"a": "b", "x-crossdock-user": "stamped", "x-crossdock-client": ""}


def test_a_refused_request_opens_no_way_back_and_a_buffer_is_only_its_links(act):
    link, address = act("link", "worker"), unique()
    name, link.link = link.link, f"{link.link}.replies"
    link.request(None, TOPICS, [], Federating(only_replies=True))
    link.link = name
    request = Message("", b"jobs", b"", 0, encode_neutral(Properties(reply_key=address.encode())))
    with pytest.raises(Denied, match="reply address"):
        link.send(link.offer(None, "jobs", Federating()), request)
    assert not act("http", "admin").post(f"/v1/topics/{address}")["routed"]
    with pytest.raises(Denied, match="belongs to a subscription or a link"):
        act("amqp", "worker").consume(f"crossdock.worker.{name}.replies")


def test_each_line_of_a_batch_is_judged_before_any_is_routed(act, closed_site):
    admin, name = act("stomp", "admin"), unique()
    admin.listen("events", f"*.{name}")

    def post(body, *sides):
        lines = "\n\n".join(json.dumps({"key": f"{side}.{name}", "body": body}) for side in sides)
        return closed_site.http("POST", "/v1/exchanges/events?batch=messages", lines, None, ("narrow", PASSWORD))

    refusal = post("refused", "up", "down")
    assert (refusal.status, refusal.json()["line"]) == (403, 3)
    assert post("granted", "up").status == 202
    assert admin.hear().body == b"granted"


def test_a_batch_that_was_stopped_says_how_to_send_it_again(act, closed_site):
    queue, bounds = unique(), {"x-max-length": 1, "x-overflow": "reject-publish"}
    act("amqp", "admin").call("queue_declare", queue, arguments=bounds)
    refusal = closed_site.http("POST", f"/v1/queues/{queue}?batch=bodies", "1\n2\n", {"Idempotency-Key": "k"})
    assert refusal.status == 429
    assert refusal.json()["error"].endswith("with the same Idempotency-Key, or the rest with a new key")


def test_a_dialler_follows_no_redirect():
    requests = []

    async def redirect(reader, writer):
        requests.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 307 Elsewhere\r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async def attempt():
        async with await asyncio.start_server(redirect, "127.0.0.1", 0) as server:
            url = RemoteUrl("crossdock", *server.sockets[0].getsockname())
            await dial(Remote("hq", (url,)), url)

    with pytest.raises(LinkError, match=r"HTTP 307 .* redirects are not followed"):
        asyncio.run(attempt())
    assert len(requests) == 1
