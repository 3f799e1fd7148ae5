"""Careless peers, which repeat whatever they are told."""

import contextlib
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Echo(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            self.request.settimeout(1)
            self.request.sendall(self.request.recv(65536))


class _Web(BaseHTTPRequestHandler):
    """`/STATUS/...` answers with that status and the whole request. `/keys/...` has the signing keys."""

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.path} {' '.join(self.headers.values())}"
        self.server.heard.append(request)
        first = self.path.split("/")[1]
        status = int(first) if first.isdecimal() else 200 if first == "keys" and self.server.keys else 500
        body = (json.dumps(self.server.keys) if first == "keys" and self.server.keys else request).encode()
        with contextlib.suppress(OSError):
            self.send_response(status, request)
            self.send_header("Location", self.path)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = answer

    def log_message(self, *_):
        """Nothing goes to stderr."""


@contextlib.contextmanager
def _serving(server):
    server.daemon_threads, server.port = True, server.server_address[1]
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with server:
        yield server
        server.shutdown()


def echo_server():
    return _serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Echo))


def web_server():
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Web)
    server.heard, server.keys = [], None
    return _serving(server)
