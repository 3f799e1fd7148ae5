"""The CPU that a site spends on a lone confirmed publish by HTTP, beside one by AMQP, which has the same commit."""

import argparse
import base64
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.load import Publisher, drive
from benchmarks.stalls import exact_cpu_seconds
from tests.support.site import Site

_ROUTES = "users: {u: {password: secret, role: admin}}\nqueues: {q: }\n"
_LOGIN = ("u", "secret")
_REQUEST = (
    b"POST /v1/queues/q HTTP/1.1\r\nHost: localhost\r\nUser-Agent: load\r\nAccept: */*\r\nAuthorization: Basic %b\r\n"
    b"Content-Type: application/json\r\nContent-Length: 256\r\n\r\n%b"
) % (base64.b64encode(":".join(_LOGIN).encode()), b"7" * 256)
_ROUNDS = 25


def post(client: socket.socket, count: int) -> None:
    for _ in range(count):
        client.sendall(_REQUEST)
        answer = b""
        while not answer.endswith(b"}\n") and (more := client.recv(4096)):
            answer += more
        if not answer.startswith(b"HTTP/1.1 202"):
            raise RuntimeError(f"a publish was answered with {answer!r}")


def _cost(site: Site, publish: Callable[[], object], count: int) -> float:
    before = exact_cpu_seconds(site.pid)
    publish()
    return (exact_cpu_seconds(site.pid) - before) / count * 1e6


def measure(folder: Path, store: str, count: int) -> None:
    with (
        Site(folder, _ROUTES + ("store: memory" if store == "memory" else "")) as site,
        socket.create_connection(("127.0.0.1", site.port("http"))) as client,
        Publisher(site.port("amqp"), "q", window=1, login=_LOGIN) as publisher,
    ):
        costs = [
            (
                _cost(site, lambda: post(client, count), count),
                _cost(site, lambda: drive(publisher, None, publisher.sent + count), count),
            )
            for _ in range(_ROUNDS)
        ]
    by_http, by_amqp = map(min, zip(*costs, strict=True))
    print(f"store in {store}: {by_http:.0f} µs by HTTP, {by_amqp:.0f} µs by AMQP")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300, help=f"in each of {_ROUNDS} rounds, of which the best counts")
    parser.add_argument("--stores", nargs="+", choices=["memory", "SQLite"], default=["memory", "SQLite"])
    options = parser.parse_args()
    for store in options.stores:
        with tempfile.TemporaryDirectory() as name:
            measure(Path(name), store, options.count)


if __name__ == "__main__":
    main()
