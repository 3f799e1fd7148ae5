"""The demo's two site processes, and the line between them."""

import asyncio
import os
import secrets
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Final

import aiohttp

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


class DemoError(Exception):
    pass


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
            raise DemoError(f"the site in {self._file.name} did not start:\n{log.read_text(errors='replace')[-2000:]}")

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
