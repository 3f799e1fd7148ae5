"""The cases that take the most memory, each on a new site that is killed if it passes `limits.memory`.

It fails if a site is killed or a message is lost.

python -m benchmarks.memory [--memory 128] [CASE ...]
"""

import argparse
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.load import Consumer, Publisher, drive, mqtt
from benchmarks.usage import peak_mib
from broker.model.settings import usual_message_size
from tests.support import amqp, bare
from tests.support.certificates import Authority
from tests.support.site import Site
from tests.support.wait import wait_until
from tests.system.pressure.support import Device

_MIB = 1 << 20
_CLIENTS = 60
_MANY = 2000
_LISTEN = "".join(f"  {name}: ${{{name.upper()}_PORT}}\n" for name in ("amqp", "stomp", "nats", "stream", "http"))


class Figures(NamedTuple):
    case: str
    limit_mib: int
    peak_mib: float
    seconds: float
    failure: str  # "" if the site lived and nothing was lost
    remark: str  # what the site did to stay within its limit


class Case(NamedTuple):
    run: Callable[[Site, ExitStack, bytes], str | None]  # with a body of almost the largest size
    queues: int = 0


@contextmanager
def _capped(site: Site, limit_mib: int) -> Iterator[list[float]]:
    """Yields the peak. The system keeps that figure, so none is missed between two looks."""
    peak, stop = [0.0], threading.Event()

    def look() -> None:
        with suppress(OSError, psutil.Error):
            peak[0] = max(peak[0], peak_mib(site.pid))
        if peak[0] > limit_mib:
            site.kill()
            stop.set()

    def watch() -> None:
        while not stop.wait(0.02):
            look()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        stop.set()
        watcher.join()
        look()


def _post(site: Site, path: str, body: bytes) -> None:
    wait_until(lambda: site.http("POST", path, body).status == 202, bare.PATIENCE, "the site to take a message")


def _deaf_readers(protocol: str, site: Site, parts: ExitStack, body: bytes) -> None:
    """One message for all. They begin to read only after a while."""
    readers = [parts.enter_context(bare.READERS[protocol](site, number)) for number in range(_CLIENTS)]
    _post(site, "/v1/topics/out", body)
    time.sleep(1.5)
    with ThreadPoolExecutor(_CLIENTS) as pool:
        list(pool.map(partial(bare.receive, fillers=len(body) - 1), readers))


def _own_messages(site: Site, parts: ExitStack, body: bytes) -> None:
    """Likewise, but each has a message of its own, so nothing can be shared."""
    for number in range(_CLIENTS):
        _post(site, f"/v1/queues/c{number}", b"%d%b" % (number, body))
    readers = [parts.enter_context(bare.READERS["amqp"](site, number)) for number in range(_CLIENTS)]
    time.sleep(1.5)
    with ThreadPoolExecutor(_CLIENTS) as pool:
        list(pool.map(partial(bare.receive, fillers=len(body) - 1), readers))


def _halting_writers(protocol: str, site: Site, parts: ExitStack, body: bytes) -> None:
    """All stop short of their message's end for a while."""
    connect, encode, confirm = bare.WRITERS[protocol]
    data, goes_on = memoryview(encode(body)), threading.Event()

    def write(number: int) -> None:
        answer = b""
        while confirm not in answer:  # HTTP asks to be tried again
            with connect(site, number) as writer:
                writer.settimeout(bare.PATIENCE)
                writer.sendall(data[:-1000])
                goes_on.wait()
                writer.sendall(data[-1000:])
                answer = b""
                while confirm not in answer and b"HTTP/1.1 503" not in answer:
                    answer += (more := writer.recv(4096))
                    assert more, f"a writer was closed after {answer[-200:]!r}"
            time.sleep(0.2)

    with ThreadPoolExecutor(_CLIENTS) as pool:
        writes = pool.map(write, range(_CLIENTS))
        time.sleep(3)
        goes_on.set()
        list(writes)
    queue = "in-log" if protocol == "stream" else "in"
    with amqp.channel(site) as channel:
        channel.basic_qos(prefetch_count=1)
        messages = channel.consume(
            queue, arguments={"x-stream-offset": "first"} if protocol == "stream" else None, inactivity_timeout=30
        )
        for _ in range(_CLIENTS):
            method, _, got = next(messages)
            assert got == body, "a message was lost or damaged"
            channel.basic_ack(method.delivery_tag)


def _fan_out(sessions: int, count: int, site: Site, parts: ExitStack, body: bytes) -> str:
    """One write of tiny messages to absent sessions. A site that cannot keep track of all must block the publisher."""
    for number in range(sessions):
        bare.READERS["mqtt"](site, number).close()
    publisher = mqtt.Publisher(site.port("mqtt"), "out", qos=1, size=16, window=count)
    parts.enter_context(publisher.socket)
    publisher.fill(count)
    publisher.socket.sendall(publisher.unsent)
    publisher.socket.settimeout(10)
    while publisher.confirmed < count:
        try:
            publisher.read()
        except TimeoutError:
            assert "are blocked: low on memory" in site.log(), "the publisher waits without a reason"
            break
    for number in (0, sessions // 2, sessions - 1):
        depth = amqp.depth(site, f"amq.mqtt./reader-{number}")
        assert depth >= publisher.confirmed, f"a session has {depth} of {publisher.confirmed} messages"
    return "" if publisher.confirmed == count else f"blocked after {publisher.confirmed:,} of {count:,}"


def _stuck_consumer(site: Site, parts: ExitStack, body: bytes) -> None:
    """It reads nothing while a publisher runs at full speed, and then gets all in order."""
    count, port = 500_000, site.port("amqp")
    consumer = parts.enter_context(Consumer(port, "flood", window=0))
    consumer.write()
    publisher = parts.enter_context(Publisher(port, "flood", window=10_000))
    drive(publisher, None, count)
    drive(publisher, consumer, count)


def _many_deaf(qos: int, site: Site, parts: ExitStack, body: bytes) -> str:
    """Each holds a little, and the site may refuse the last. At QoS 1, some come back and must get every message."""
    kind, count, body = "mqtt" if qos else "mqtt-qos0", 60, bare.FILLER * 8000 + bare.END
    readers = []
    with suppress(AssertionError, OSError):
        for number in range(_MANY):
            readers.append(parts.enter_context(bare.READERS[kind](site, number)))
    assert len(readers) == _MANY or "has reached `limits.memory`" in site.log(), "a connection failed"
    taken, deadline = 0, time.monotonic() + 20
    while taken < count and time.monotonic() < deadline:
        taken += (is_taken := site.http("POST", "/v1/topics/out", body).status == 202)
        time.sleep(0 if is_taken else 0.05)
    assert taken == count or "are blocked: low on memory" in site.log(), "the publisher waits without a reason"
    time.sleep(1.5)
    for reader in readers:
        reader.close()
    for number in range(0, len(readers), 100) if qos else ():
        device = Device(site, f"reader-{number}")
        parts.callback(device.close)
        assert [device.receive(acknowledge=True) for _ in range(taken)] == [body] * taken
    return f"{len(readers):,} of {_MANY:,} were let in, and {taken} of {count} messages"


def _remote_backlogs(site: Site, parts: ExitStack, body: bytes) -> None:
    """Ten shovels from another broker stand still at full queues for a while, and then move all."""
    names, count = [f"q{number}" for number in range(10)], 150
    far = parts.enter_context(Site(site.folder / "far", "site: far"))
    for name in names:
        with Publisher(far.port("amqp"), name, size=100_000) as publisher:
            drive(publisher, None, count)
    links = f"remotes: {{far: 'amqp://guest:guest@127.0.0.1:{far.port('amqp')}'}}\nshovels:\n"
    links += "".join(f"  {name}: {{from: {{remote: far, queue: {name}}}, to: {{queue: {name}}}}}\n" for name in names)
    before = site.file.read_text()
    for settings in ("{max_length: 1, overflow: reject}", "{}"):
        queues = "queues:\n" + "".join(f"  {name}: {settings}\n" for name in names)
        site.rewrite(before.replace("queues:\n", links + queues))
        assert site.http("POST", "/v1/reload").status == 200
        time.sleep(3)
    for name in names:
        with Consumer(site.port("amqp"), name) as consumer:
            drive(None, consumer, count)


CASES = {
    **{f"deaf-{name}": Case(partial(_deaf_readers, name), _CLIENTS) for name in bare.READERS},
    "deaf-unshared": Case(_own_messages, _CLIENTS),
    **{f"halting-{name}": Case(partial(_halting_writers, name)) for name in bare.WRITERS},
    "fan-out": Case(partial(_fan_out, 1000, 3000)),
    "stuck-consumer": Case(_stuck_consumer),
    "remote-backlogs": Case(_remote_backlogs),
    "many-qos0": Case(partial(_many_deaf, 0)),
    "many-qos1": Case(partial(_many_deaf, 1)),
}


def measure_case(name: str, limit_mib: int) -> Figures:
    """The site has every listener, and has served the operator and reloaded before the case begins."""
    case, failure, remark = CASES[name], "", ""
    body = bare.FILLER * (usual_message_size(limit_mib * _MIB) * 15 // 16) + bare.END
    with tempfile.TemporaryDirectory() as folder:
        tls = f"{{address: '${{TLS_PORT}}', tls: {{{Authority(Path(folder)).issue().yaml}}}}}"
        listen = f"listen:\n{_LISTEN}  mqtt: ['${{MQTT_PORT}}', {tls}]\n"
        routes = f"limits: {{memory: {limit_mib}MiB}}\n{bare.routes(case.queues)}{listen}"
        with Site(Path(folder), routes) as site:
            began = time.monotonic()
            with _capped(site, limit_mib) as peak:
                try:
                    assert site.http("POST", "/v1/reload").status == site.http("GET", "/v1/status").status == 200
                    with ExitStack() as parts:
                        remark = case.run(site, parts, body) or ""
                except Exception as error:  # each library has its own
                    failure = f"{type(error).__name__}: {error}"
            failure = "the site passed its limit, and was killed" if peak[0] > limit_mib else failure
    return Figures(name, limit_mib, peak[0], time.monotonic() - began, failure, remark)


def measure(names: Sequence[str] = (), limit_mib: int = 128) -> Iterator[Figures]:
    """Without names, every case."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for name in names or CASES:
        yield measure_case(name, limit_mib)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--memory", type=int, default=128, help="limits.memory, in MiB")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()}")
    print("| Case | Limit, MiB | Peak, MiB | Seconds | Outcome |\n|---|---|---|---|---|")
    failed = []
    for case, limit, peak, seconds, failure, remark in measure(options.cases, options.memory):
        print(f"| {case} | {limit} | {peak:.0f} | {seconds:.0f} | {failure or remark or 'passed'} |", flush=True)
        failed += [case] * bool(failure)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
