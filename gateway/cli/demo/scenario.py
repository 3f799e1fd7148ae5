"""What happens in the demo, and what it shows meanwhile."""

import asyncio
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import aiohttp
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from gateway.cli.demo.clients import CountingConsumer, Device
from gateway.cli.demo.sites import DemoError, DemoSites

_DEVICES: Final = 10
_DRAIN_SECONDS: Final = 60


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
            raise DemoError(f"the demo cannot go on: {error}") from None
        finally:
            watching.cancel()
            for device in scenario.devices:
                device.should_finish = device.should_give_up = True
            await sites.close()
    return count(scenario.devices, scenario.consumer)
