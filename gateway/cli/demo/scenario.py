"""The demo: two site processes and their line, devices on paho-mqtt, a consumer on aiormq, and what happens to them."""

import asyncio
import json
import os
import random
import secrets
import signal
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import aiohttp
import aiormq
from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from gateway.cli.terminal import CommandError

LOOPBACK: Final = "127.0.0.1"
_START_SECONDS: Final = 60

_EDGE: Final = """\
site: plant-1
listen: {{mqtt: {mqtt}, http: {edge}}}
limits: {{disk_free: 16MiB}}
remotes:
  hq: crossdock://plant-1:{password}@127.0.0.1:{line}
shovels:
  telemetry:
    from: {{topic: "sensors/#"}}
    to: {{remote: hq, exchange: telemetry, key: "{{site}}.{{key}}"}}
    retry: {{max: 500ms}}
"""
_HQ: Final = """\
site: hq
listen: {{amqp: {amqp}, http: {hq}}}
limits: {{disk_free: 16MiB}}
users:
  plant-1: {{password: {password}}}
  reader: {{password: {password}}}
exchanges:
  telemetry: topic
queues:
  readings:
    bind: {{exchange: telemetry, key: "*.sensors.#"}}
"""

_QUEUE: Final = "readings"
_PAUSE_SECONDS: Final = 0.02
_RECONNECT_SECONDS: Final = 0.1

_DEVICES: Final = 10
_DRAIN_SECONDS: Final = 60


class SiteProcess:
    def __init__(self, file: Path, routes: str, http_port: int, web: aiohttp.ClientSession) -> None:
        file.write_text(routes)
        self.is_up = False
        self._file = file
        self._url = f"http://{LOOPBACK}:{http_port}"
        self._web = web
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        log = self._file.with_suffix(".log")
        with log.open("ab") as output:
            command = (sys.executable, "-P", "-m", "gateway", "run", self._file)
            env = os.environ | {"TMPDIR": str(self._file.parent)}  # a killed site leaves its run file there
            self._process = await asyncio.create_subprocess_exec(*command, stdout=output, stderr=output, env=env)
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_SECONDS):
                while self._process.returncode is None and not self.is_up:
                    await asyncio.sleep(0.05)
                    self.is_up = await self.get("/readyz") is not None
        if not self.is_up:
            raise CommandError(
                f"the site in {self._file.name} did not start:\n{log.read_text(errors='replace')[-2000:]}"
            )

    async def kill(self) -> None:
        self.is_up = False
        if self._process is not None and self._process.returncode is None:
            self._process.kill()
            await self._process.wait()

    async def get(self, path: str) -> Any:
        """None while the site does not answer."""
        try:
            async with self._web.get(self._url + path, raise_for_status=True) as response:
                return await response.json()
        except (aiohttp.ClientError, TimeoutError):
            return None


class Relay:
    """A TCP relay that can be cut, losing whatever is on its way."""

    def __init__(self, port: int, target: int) -> None:
        self._port = port
        self._target = target
        self._server: asyncio.Server | None = None
        self._ends: set[asyncio.StreamWriter] = set()

    @property
    def is_up(self) -> bool:
        return self._server is not None

    async def restore(self) -> None:
        self._server = await asyncio.start_server(self._relay, LOOPBACK, self._port)

    async def cut(self) -> None:
        if self._server is not None:
            self._server.close()
            self._server = None
        while self._ends:
            for end in self._ends:
                end.transport.abort()
            await asyncio.sleep(0.01)

    async def _relay(self, near_in: asyncio.StreamReader, near_out: asyncio.StreamWriter) -> None:
        self._ends.add(near_out)
        with suppress(OSError):
            far_in, far_out = await asyncio.open_connection(LOOPBACK, self._target)
            await asyncio.gather(_copy(near_in, far_out), _copy(far_in, near_out))
        near_out.close()
        self._ends.discard(near_out)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.transport.abort()


class DemoSites:
    """The two sites and their line, on free ports."""

    def __init__(self, folder: Path, web: aiohttp.ClientSession) -> None:
        self._reservations = ExitStack()
        ports = {name: self._reserve_port() for name in ("mqtt", "amqp", "edge", "hq", "line")}
        if sys.platform != "linux":  # only Linux lets a server bind beside a reservation
            self._reservations.close()
        password = secrets.token_hex(12)
        self.edge = SiteProcess(folder / "edge.yaml", _EDGE.format(password=password, **ports), ports["edge"], web)
        self.hq = SiteProcess(folder / "hq.yaml", _HQ.format(password=password, **ports), ports["hq"], web)
        self.line = Relay(ports["line"], ports["hq"])
        self.mqtt_port: int = ports["mqtt"]
        self.amqp_url = f"amqp://reader:{password}@{LOOPBACK}:{ports['amqp']}/"

    async def close(self) -> None:
        await asyncio.gather(self.edge.kill(), self.hq.kill(), self.line.cut())
        self._reservations.close()

    def _reserve_port(self) -> int:
        """Bound but not listening, so that no other program is given the port while its server is down."""
        holder = self._reservations.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        return int(holder.getsockname()[1])


class Device(threading.Thread):
    """Publishes numbered readings at QoS 1. One that was not acknowledged is sent again, with the same message id."""

    def __init__(self, name: str, port: int) -> None:
        super().__init__(name=name, daemon=True)
        self.sent = 0  # and acknowledged
        self.should_finish = False  # once the reading in hand is acknowledged
        self.should_give_up = False
        self._port = port
        self._client: paho.Client | None = None

    def run(self) -> None:
        while not self.should_finish:
            body = json.dumps({"device": self.name, "number": self.sent, "celsius": round(random.gauss(21, 2), 1)})
            while not self._publish(body):
                if self.should_give_up:
                    return
                self._client = None
                time.sleep(_RECONNECT_SECONDS)
            self.sent += 1
            time.sleep(_PAUSE_SECONDS)
        if self._client is not None:
            self._client.disconnect()

    def _publish(self, body: str) -> bool:
        if self._client is None:
            self._client = paho.Client(CallbackAPIVersion.VERSION2, self.name, protocol=paho.MQTTv5)
            try:
                self._client.connect(LOOPBACK, self._port)
            except OSError:
                return False
        client, is_accepted = self._client, []
        client.on_publish = lambda _client, _data, _number, code, _properties: is_accepted.append(not code.is_failure)
        properties = Properties(PacketTypes.PUBLISH)  # type: ignore[no-untyped-call]
        properties.UserProperty = ("message-id", str(self.sent))
        client.publish(f"sensors/{self.name}/temperature", body, qos=1, properties=properties)
        while not is_accepted and not self.should_give_up and client.loop(0.1) == paho.MQTT_ERR_SUCCESS:
            pass
        return any(is_accepted)


class CountingConsumer:
    """Counts every delivery as it comes, and filters nothing."""

    _connection: aiormq.abc.AbstractConnection
    _channel: aiormq.abc.AbstractChannel

    def __init__(self, url: str) -> None:
        self.deliveries: Counter[tuple[str, int]] = Counter()
        self.received = 0
        self.out_of_order = 0
        self._url = url
        self._latest: dict[str, int] = {}
        self._unacknowledged = 0
        self._tag = ""

    async def attach(self) -> None:
        async with asyncio.timeout(30):
            self._connection = await aiormq.connect(self._url)
        self._channel = await self._connection.channel()
        await self._channel.basic_qos(prefetch_count=200)
        self._tag = (await self._channel.basic_consume(_QUEUE, self._take)).consumer_tag or ""

    async def waiting(self) -> int:
        return (await self._channel.queue_declare(_QUEUE, durable=True)).message_count or 0

    async def detach(self) -> None:
        """In good order: AMQP delivers again whatever has no stored acknowledgement."""
        tag, self._tag = self._tag, ""
        if not tag:
            return
        await self._channel.basic_cancel(tag)
        await asyncio.sleep(0.05)
        while self._unacknowledged:
            await asyncio.sleep(0.01)
        await self.waiting()  # answered once all before it is stored
        await self._connection.close()

    async def _take(self, message: aiormq.abc.DeliveredMessage) -> None:
        reading = json.loads(message.body)
        device, number = reading["device"], reading["number"]
        self.received += 1
        self.deliveries[device, number] += 1
        self.out_of_order += number < self._latest.get(device, 0)
        self._latest[device] = max(number, self._latest.get(device, 0))
        self._unacknowledged += 1
        try:
            await self._channel.basic_ack(message.delivery_tag or 0)
        finally:
            self._unacknowledged -= 1


@dataclass(frozen=True)
class Counts:
    sent: int
    received: int
    lost: int
    repeated: int
    out_of_order: int


def count(devices: Sequence[Device], consumer: CountingConsumer) -> Counts:
    sent = {(device.name, number) for device in devices for number in range(device.sent)}
    repeated = consumer.received - len(consumer.deliveries)
    return Counts(len(sent), consumer.received, len(sent - consumer.deliveries.keys()), repeated, consumer.out_of_order)


class _Scenario:
    def __init__(self, sites: DemoSites, console: Console, pace: float) -> None:
        self.devices = [Device(f"device-{number}", sites.mqtt_port) for number in range(1, _DEVICES + 1)]
        self.consumer = CountingConsumer(sites.amqp_url)
        self._sites = sites
        self._console = console
        self._pace = pace
        self._link: dict[str, Any] = {}

    async def run(self) -> None:
        sites = self._sites
        self._console.print("Starting two sites, plant-1 and hq, each as a process of its own.")
        await sites.line.restore()
        await sites.hq.start()
        await sites.edge.start()
        await self.consumer.attach()
        for device in self.devices:
            device.start()
        await self._scene(f"{_DEVICES} devices publish to plant-1 over MQTT. A consumer reads at hq over AMQP.", 2)
        await sites.line.cut()
        await self._scene("The line is cut. Readings pile up on plant-1's disk.", 3)
        await sites.edge.kill()
        await self._scene("plant-1 is killed, with the line still down.", 0.5)
        await sites.edge.start()
        await self._scene("plant-1 is back, with its backlog.", 1.5)
        await sites.line.restore()
        await self._scene("The line is back.", 2)
        await self.consumer.detach()
        await sites.hq.kill()
        await self._scene("The consumer takes a break, and hq is killed while readings are crossing.", 0.5)
        await sites.hq.start()
        await self.consumer.attach()
        await self._scene("hq and its consumer are back.", 2)
        await self._drain()

    async def watch(self) -> None:
        while True:
            await self._ask_edge()
            await asyncio.sleep(0.1)

    def picture(self) -> RenderableType:
        sites, sent = self._sites, sum(device.sent for device in self.devices)
        parts = (("plant-1", sites.edge.is_up), ("line", sites.line.is_up), ("hq", sites.hq.is_up))
        states = [
            Text(f"{name} {'up' if is_up else 'DOWN'}", "green" if is_up else "bold red") for name, is_up in parts
        ]
        bar = ProgressBar(max(sent, 1), self.consumer.received, width=60)
        return Group(Text(), Text("  ──  ").join(states), bar, Text(), Text(self._figures()))

    async def _drain(self) -> None:
        for device in self.devices:
            device.should_finish = True
        with suppress(TimeoutError):  # then the counts show what is missing
            async with asyncio.timeout(_DRAIN_SECONDS):
                while any(device.is_alive() for device in self.devices):
                    await asyncio.sleep(0.05)
                while not await self._ask_edge() or self._link["backlog"] or await self.consumer.waiting():
                    await asyncio.sleep(0.05)
        await self.consumer.detach()
        await self._scene("The devices have stopped.", 0)

    async def _ask_edge(self) -> bool:
        links = await self._sites.edge.get("/v1/links")
        self._link = links[0] if links else {}
        return bool(links)

    async def _scene(self, text: str, seconds: float) -> None:
        self._console.print(text)
        await asyncio.sleep(seconds * self._pace)
        if not self._console.is_terminal:
            self._console.print(f"    {self._figures()}")

    def _figures(self) -> str:
        link = (
            f"link {self._link['state']}, backlog {self._link['backlog']}" if self._link else "no answer from plant-1"
        )
        return f"sent {sum(device.sent for device in self.devices)}, received {self.consumer.received}, {link}"


async def run_demo(folder: Path, console: Console, pace: float) -> Counts:
    playing = asyncio.current_task()
    assert playing is not None
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, playing.cancel)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(5)) as web:
        sites = DemoSites(folder, web)
        scenario = _Scenario(sites, console, pace)
        watching = asyncio.create_task(scenario.watch())
        try:
            with Live(console=console, get_renderable=scenario.picture, transient=True, refresh_per_second=10):
                await scenario.run()
        except OSError as error:
            raise CommandError(f"the demo cannot go on: {error}") from None
        finally:
            watching.cancel()
            for device in scenario.devices:
                device.should_finish = device.should_give_up = True
            await sites.close()
    return count(scenario.devices, scenario.consumer)
