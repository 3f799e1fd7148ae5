"""Logs in with each protocol's real client, and publishes one message to `amq.topic`."""

import asyncio
import base64
import contextlib
import http.client
import logging
import queue
import secrets
import socket
from typing import NamedTuple

import nats
import pika
import stomp
import websocket
from paho.mqtt import client as paho

from tests.support.web import request

PROTOCOLS = ("amqp", "mqtt", "stomp", "nats", "http")
WAYS = (*PROTOCOLS, "mqtt over websocket", "stomp over websocket")
SECONDS = 30

# A queue that shows, by its stamp, who the site took the sender for.
SEEN = "queues: {seen: {bind: {key: '#'}}}"
WATCHER = ("watcher", "watcher-password")
WATCHER_ENTRY = "watcher: {password: watcher-password, role: admin}"


class Refused(Exception):
    """The login was."""


class Visit(NamedTuple):
    port: int
    user: str | None
    password: str | None
    tls: object
    key: str
    body: bytes


def listen(tls=""):
    """A `listen` section. `${PLAIN_PORT}` is for the watcher."""
    lines = {name: f'{{address: "${{{name.upper()}_PORT}}"{tls and f", tls: {{{tls}}}"}}}' for name in PROTOCOLS}
    lines["http"] = f'[{lines["http"]}, "${{PLAIN_PORT}}"]'
    return "listen:\n" + "".join(f"  {name}: {line}\n" for name, line in lines.items())


def publish(site, way, user=None, password=None, tls=None, key="hello", body=b"hi"):
    port = site.port("http" if "websocket" in way else way)
    globals()[f"_{way.replace(' ', '_')}"](Visit(port, user, password, tls, key, body))


def taken_for(site, way, user=None, password=None, tls=None):
    """Logs in and publishes. Returns the user that the site stamped on the message."""
    body = secrets.token_hex(8)
    publish(site, way, user, password, tls, body=body.encode())
    return stamp_on(site, body)


def stamp_on(site, body):
    while True:
        pull = request(
            site.port("plain"),
            "POST",
            f"/v1/queues/seen/pull?max=1000&wait={SECONDS}&lease=3600",
            auth=WATCHER,
            timeout=2 * SECONDS,
        )
        messages = pull.json()["messages"]
        assert messages, "the message did not arrive"
        for message in messages:
            if message["body"] == body:
                return message["headers"]["x-crossdock-user"]


def link_in(make_site, name, remote):
    """Starts a site that sends what is published on it to `amq.topic` at this remote."""
    shovel = "shovels: {up: {from: {topic: '#'}, to: {remote: hq, topic: '{key}'}}}"
    edge = make_site(f"site: {name}\nremotes: {{hq: {remote}}}\n{shovel}", ("http",))
    assert edge.http("POST", "/v1/topics/hello", f"from {name}").status in (200, 202)
    return edge


def _amqp(visit):
    credentials = pika.PlainCredentials(visit.user or "", visit.password or "")
    if visit.user is None and visit.password is None and visit.tls:
        credentials = pika.credentials.ExternalCredentials()
    logging.getLogger("pika").setLevel(logging.CRITICAL)
    options = pika.SSLOptions(visit.tls, "127.0.0.1") if visit.tls else None
    try:
        connection = pika.BlockingConnection(
            pika.ConnectionParameters("127.0.0.1", visit.port, credentials=credentials, ssl_options=options)
        )
    except pika.exceptions.AMQPConnectionError as error:
        raise Refused(repr(error)) from None
    with connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.basic_publish("amq.topic", visit.key, visit.body)


def _mqtt(visit, transport="tcp"):
    client, events = paho.Client(paho.CallbackAPIVersion.VERSION2, protocol=paho.MQTTv5, transport=transport), []
    client.ws_set_options("/ws")
    if visit.user or visit.password:
        client.username_pw_set(visit.user or "", visit.password)
    if visit.tls:
        client.tls_set_context(visit.tls)
    client.on_connect = client.on_publish = client.on_disconnect = lambda *given: events.append(given[3])

    def next_event():
        while not events:
            if client.loop(1) and not events:
                raise Refused("the connection was lost")
        return events.pop(0)

    client.connect("127.0.0.1", visit.port)
    with contextlib.closing(client.socket()):
        if (answer := next_event()).is_failure:
            raise Refused(str(answer))
        client.publish(visit.key.replace(".", "/"), visit.body, qos=1)
        assert not next_event().is_failure
        client.disconnect()


def _mqtt_over_websocket(visit):
    _mqtt(visit, "websockets")


def _stomp(visit):
    connection, frames = stomp.Connection12([("127.0.0.1", visit.port)], vhost="/"), queue.Queue()
    if visit.tls:  # stomp.py takes files and no context, so it is given a socket
        transport = connection.transport
        secure = visit.tls.wrap_socket(socket.create_connection(("127.0.0.1", visit.port)), server_hostname="127.0.0.1")
        transport.current_host_and_port = "127.0.0.1", visit.port
        transport.attempt_connection = lambda: setattr(transport, "socket", secure)

    class Listener(stomp.ConnectionListener):
        on_connected = on_receipt = on_error = staticmethod(frames.put)

        def on_disconnected(self):
            frames.put(stomp.utils.Frame("LOST"))

    connection.set_listener("", Listener())
    connection.connect(visit.user, visit.password)
    if (answer := frames.get(timeout=SECONDS)).cmd != "CONNECTED":
        raise Refused(str(answer.headers))
    connection.send(f"/topic/{visit.key}", visit.body, receipt="sent")
    assert frames.get(timeout=SECONDS).cmd == "RECEIPT"
    connection.disconnect()


def stomp_socket(port, user, password, tls=None):
    """A WebSocket that has logged in."""
    url = f"{'wss' if tls else 'ws'}://127.0.0.1:{port}/ws"
    connection = websocket.create_connection(
        url, SECONDS, sslopt={"context": tls}, subprotocols=["v12.stomp"], skip_utf8_validation=True
    )
    login = "".join(f"{name}:{value}\n" for name, value in (("login", user), ("passcode", password)) if value)
    connection.send(f"CONNECT\naccept-version:1.2\nhost:/\n{login}\n\0")
    if not (answer := connection.recv()).startswith("CONNECTED"):
        connection.close()
        raise Refused(answer)
    return connection


def _stomp_over_websocket(visit):
    with contextlib.closing(stomp_socket(visit.port, visit.user, visit.password, visit.tls)) as connection:
        connection.send_binary(b"SEND\ndestination:/topic/%b\nreceipt:1\n\n%b\0" % (visit.key.encode(), visit.body))
        assert connection.recv().startswith("RECEIPT")


def _nats(visit):
    async def ignore(_):
        pass

    async def run():
        login = {"user": visit.user, "password": visit.password or ""} if visit.user else {"token": visit.password}
        once = {"allow_reconnect": False, "max_reconnect_attempts": 1, "reconnect_time_wait": 0, "error_cb": ignore}
        try:
            url = f"nats://127.0.0.1:{visit.port}"
            client = await nats.connect(url, tls=visit.tls, connect_timeout=SECONDS, **login, **once)
        except nats.errors.Error as error:
            raise Refused(str(error)) from None
        await client.publish(visit.key, visit.body)
        await client.flush(SECONDS)
        await client.flush(SECONDS)  # the first may overtake the message
        await client.close()

    asyncio.run(run())


def _http(visit):
    headers = {"Authorization": f"Bearer {visit.password}"} if visit.password else {}
    if visit.user:
        headers = {
            "Authorization": "Basic " + base64.b64encode(f"{visit.user}:{visit.password or ''}".encode()).decode()
        }
    if visit.tls:
        connection = http.client.HTTPSConnection("127.0.0.1", visit.port, timeout=SECONDS, context=visit.tls)
    else:
        connection = http.client.HTTPConnection("127.0.0.1", visit.port, timeout=SECONDS)
    with contextlib.closing(connection):
        connection.request("POST", f"/v1/topics/{visit.key.replace('.', '/')}", visit.body, headers)
        response = connection.getresponse()
        if response.status not in (200, 202):
            raise Refused(f"{response.status} {response.read().decode()}")
