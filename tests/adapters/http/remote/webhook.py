"""A real HTTP server, from the standard library, that records what is posted to it."""

import contextlib
import socket
import threading
import time
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.support.ports import free_port, release_port


class Call(NamedTuple):
    target: str
    headers: Message
    body: bytes
    at: float

    def header(self, name):
        return None if name not in self.headers else self.headers[name].encode("latin-1").decode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        call = Call(self.requestline.split()[1], self.headers, self.rfile.read(length), time.monotonic())
        answer = self.server.webhook.receive(call) if len(call.body) == length else None
        if answer is None:
            self.close_connection = True
        elif callable(answer):
            answer(self)
        else:
            status, headers = answer if isinstance(answer, tuple) else (answer, {})
            self.send_response(status)
            for name, value in {"Content-Length": 0, **headers}.items():
                self.send_header(name, value)
            self.end_headers()

    def do_GET(self):
        self.server.webhook.gets.append(self.path)
        self.send_response(200)
        self.send_header("Content-Length", 0)
        self.end_headers()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def get_request(self):
        connection, address = super().get_request()
        if self.webhook.tls:
            connection = self.webhook.tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        self.connections.add(connection)
        return connection, address

    def close_request(self, request):
        self.connections.discard(request)
        super().close_request(request)

    def finish_request(self, request, address):
        with contextlib.suppress(OSError):
            super().finish_request(request, address)


class Webhook:
    """`answer(call)` gives a status, a status with headers, a function of the handler, or None to hang up."""

    def __init__(self, answer=lambda call: 200, tls=None):
        self.answer, self.tls = answer, tls
        self.calls, self.gets = [], []
        self._port = free_port()
        self._server = None

    def port(self):
        return self._port

    def receive(self, call):
        self.calls.append(call)
        return self.answer(call)

    def bodies(self):
        return [call.body for call in self.calls]

    def start(self):
        self._server = _Server(("127.0.0.1", self._port), _Handler)
        self._server.webhook, self._server.connections = self, set()
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def stop(self):
        if server := self._server:
            self._server = None
            server.shutdown()
            server.server_close()
            for connection in server.connections.copy():
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.stop()
        release_port(self._port)
