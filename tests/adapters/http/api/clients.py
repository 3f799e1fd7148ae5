"""What the tests ask of a site, over plain sockets."""

import base64
import http.client
import json
import secrets
import socket
from urllib.parse import quote

MESSAGE_SIZE = 2 << 20
PAGE = "https://app.example.com"
NDJSON = {"Content-Type": "application/x-ndjson"}


def new_name():
    return "t" + secrets.token_hex(6)


def ndjson(*lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


def body_of(message):
    return message["body"].encode() if "body" in message else base64.b64decode(message["body_base64"])


def publish(site, path, body=b"", headers=None, **options):
    response = site.http("POST", path, body, headers, **options)
    assert response.status == 202, response.body
    return response.json()


def pull(site, queue, query="", **options):
    response = site.http("POST", f"/v1/queues/{quote(queue, safe='')}/pull?{query}", **options)
    assert response.status == 200, response.body
    return response.json()


def drain(site, queue, **options):
    messages = []
    while (pulled := pull(site, queue, "max=1000", **options))["messages"]:
        messages += pulled["messages"]
        ack = site.http("POST", f"/v1/queues/{quote(queue, safe='')}/ack", {"lease": pulled["lease"]}, **options)
        assert ack.status == 200
    return messages


def bodies(messages):
    return [message["body"] for message in messages]


def assert_error(response, status, code, words):
    assert (response.status, response.headers["Content-Type"]) == (status, "application/json"), response.body
    assert response.json()["code"] == code
    assert words in response.json()["error"]


def connect(site, data=b"", small_buffer=False):
    sock = socket.socket()
    if small_buffer:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 10)
    sock.settimeout(40)
    sock.connect(("127.0.0.1", site.port("http")))
    sock.sendall(data)
    return sock


def head(path, *headers, method="POST"):
    return "\r\n".join([f"{method} {path} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def read_answer(sock):
    response = http.client.HTTPResponse(sock)
    response.begin()
    return response.status, json.loads(response.read())


def read_to_end(sock):
    with sock, sock.makefile("rb") as file:
        return file.read()


class Events:
    """Subscribed once it exists."""

    def __init__(self, site, path, small_buffer=False, headers=()):
        self.last_id = None
        self._sock = connect(site, head(path, *headers, method="GET"), small_buffer)
        self.response = http.client.HTTPResponse(self._sock)
        self.response.begin()
        assert self.response.status == 200, self.response.read()

    def next_event(self):
        """The type and data of the next event, or None at a proper end of the stream."""
        fields = {}
        while line := self.response.readline():
            if line == b"\n" and "data" in fields:
                return fields.get("event", "message"), json.loads(fields["data"])
            name, _, value = line.decode().rstrip("\n").partition(": ")
            fields[name] = value
            self.last_id = fields.get("id", self.last_id)
        return None

    def next(self):
        kind, data = self.next_event()
        assert kind == "message"
        return data

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.response.close()
        self._sock.close()
