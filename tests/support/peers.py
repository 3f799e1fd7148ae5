"""Other brokers, as real processes on loopback. Making one installs it if need be, or raises UnavailableError."""

import getpass
import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self

from tests.support.install import mosquitto_program, nats_program, rabbitmq_prefix, version_of
from tests.support.ports import free_port, is_listening, release_port
from tests.support.process import Process
from tests.support.wait import wait_until
from tests.support.web import Response, request


class Peer(ABC):
    """Keeps its ports and its data across restarts. `config` is added to the broker's own configuration file.

    `age` chooses the oldest or the newest of the versions that are tested.
    """

    PROTOCOLS: ClassVar[tuple[str, ...]]
    INTERNAL_PORTS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, folder: Path, config: str = "", age: str | None = None) -> None:
        self._age = age
        self._program = self._install()
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder.resolve()
        self.config = config
        self._log = self.folder / "peer.log"
        self._log.touch()
        self._ports = {name: free_port() for name in self.PROTOCOLS + self.INTERNAL_PORTS}
        self._process: Process | None = None

    def port(self, protocol: str | None = None) -> int:
        return self._ports[protocol or self.PROTOCOLS[0]]

    @property
    def url(self) -> str:
        return f"{self.PROTOCOLS[0]}://127.0.0.1:{self.port()}"

    @property
    def pid(self) -> int:
        assert self._process, "the peer was never started"
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.exit_code() is None

    def start(self, timeout: float = 180) -> Self:
        name = type(self).__name__
        assert not self.is_running, f"{name} is already running"
        offset = len(self.log())
        self._process = self._spawn()

        def is_ready() -> bool:
            assert self.is_running, f"{name} exited before it was ready:\n{self.log()[-4000:]}"
            return self._has_started(self.log()[offset:]) and all(is_listening(self.port(p)) for p in self.PROTOCOLS)

        wait_until(is_ready, timeout, f"{name} to be ready", show=lambda: self.log()[-4000:])
        return self

    def stop(self, timeout: float = 60) -> None:
        """SIGTERM, so that the broker saves what it holds."""
        if self._process:
            assert self._process.stop(timeout) is not None, f"{type(self).__name__} ignored SIGTERM for {timeout:g} s"

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def restart(self, hard: bool = False) -> None:
        if hard:
            self.kill()
        else:
            self.stop()
        self.start()

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def close(self) -> None:
        self.kill()
        while self._ports:
            release_port(self._ports.popitem()[1])

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, name: str, *lines: str) -> str:
        (self.folder / name).write_text("\n".join(lines) + "\n")
        return str(self.folder / name)

    @abstractmethod
    def _install(self) -> Path: ...

    @abstractmethod
    def _spawn(self) -> Process: ...

    @abstractmethod
    def _has_started(self, log: str) -> bool: ...


class RabbitMQ(Peer):
    """RabbitMQ with MQTT, STOMP, streams, management, shovel and federation. Users: guest/guest and admin/admin."""

    PROTOCOLS = ("amqp", "mqtt", "stomp", "http", "stream")
    INTERNAL_PORTS = ("distribution", "epmd")
    _PLUGINS = (
        "mqtt",
        "stomp",
        "stream",
        "management",
        "shovel",
        "shovel_management",
        "federation",
        "federation_management",
    )
    _epmd: Process | None = None

    @property
    def url(self) -> str:
        return f"amqp://admin:admin@127.0.0.1:{self.port()}"

    @property
    def version(self) -> str:
        return version_of("rabbitmq", self._age)

    @property
    def prefix(self) -> Path:
        return self._program

    def api(self, method: str, path: str, body: dict[str, Any] | None = None) -> Response:
        """Call the management API, as in `api("GET", "/api/queues/%2F")`."""
        return request(self.port("http"), method, path, body, auth=("admin", "admin"))

    def close(self) -> None:
        if self._epmd:
            self._epmd.kill()
        super().close()

    def _install(self) -> Path:
        return rabbitmq_prefix(self._age)

    def _spawn(self) -> Process:
        if not self._epmd:
            # Left to itself, Erlang would start its port mapper as a daemon that outlives us.
            command = [self._program / "bin/epmd", "-address", "127.0.0.1", "-port", str(self.port("epmd"))]
            self._epmd = Process(command, self._log)
            wait_until(lambda: is_listening(self.port("epmd")), what="Erlang's port mapper", show=self.log)
        plugins = ", ".join(f"rabbitmq_{name}" for name in self._PLUGINS)
        env = {
            "PATH": f"{self._program / 'bin'}:/usr/bin:/bin",
            "HOME": str(self.folder),
            "ERL_EPMD_PORT": str(self.port("epmd")),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODENAME": f"rabbit{self.port()}@localhost",
            "RABBITMQ_DIST_PORT": str(self.port("distribution")),
            "RABBITMQ_CONFIG_FILE": self._write("rabbitmq.conf", *self._settings(), self.config),
            "RABBITMQ_ENABLED_PLUGINS_FILE": self._write("enabled_plugins", f"[{plugins}]."),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "log"),
            # Idle schedulers spin by default, which starves everything else on a small machine.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none"
            " -kernel inet_dist_use_interface {127,0,0,1}",
            # Makes the start script exec the Erlang machine, so that `pid` is the broker's own.
            "RUNNING_UNDER_SYSTEMD": "true",
        }
        return Process([self._program / "lib/rabbitmq/sbin/rabbitmq-server"], self._log, env)

    def _settings(self) -> list[str]:
        users = ("guest", "admin")
        everything = {"vhost": "/", "configure": ".*", "write": ".*", "read": ".*"}
        definitions = {
            "vhosts": [{"name": "/"}],
            "users": [{"name": user, "password": user, "tags": ["administrator"]} for user in users],
            "permissions": [{"user": user, **everything} for user in users],
        }
        return [
            f"listeners.tcp.default = 127.0.0.1:{self.port('amqp')}",
            f"mqtt.listeners.tcp.default = 127.0.0.1:{self.port('mqtt')}",
            f"stomp.listeners.tcp.default = 127.0.0.1:{self.port('stomp')}",
            f"stream.listeners.tcp.1 = 127.0.0.1:{self.port('stream')}",
            "stream.advertised_host = 127.0.0.1",
            f"stream.advertised_port = {self.port('stream')}",
            f"management.tcp.port = {self.port('http')}",
            "management.tcp.ip = 127.0.0.1",
            "definitions.import_backend = local_filesystem",
            f"definitions.local.path = {self._write('definitions.json', json.dumps(definitions))}",
            "log.console = true",
            "log.console.use_colors = off",
        ]

    def _has_started(self, log: str) -> bool:
        return "Server startup complete" in log


class StockMosquitto(Peer):
    """With Mosquitto's default settings, but for a listener that takes any login."""

    PROTOCOLS = ("mqtt",)
    SETTINGS: ClassVar[tuple[str, ...]] = ()

    @property
    def version(self) -> str:
        return version_of("mosquitto", self._age)

    def _install(self) -> Path:
        return mosquitto_program(self._age)

    def _spawn(self) -> Process:
        file = self._write(
            "mosquitto.conf",
            f"user {getpass.getuser()}",  # As root it would become a user who cannot write here.
            f"persistence_location {self.folder}/",
            *self.SETTINGS,
            "allow_anonymous true",
            f"listener {self.port()} 127.0.0.1",
            self.config,
        )
        return Process([self._program, "--config-file", file], self._log)

    def _has_started(self, log: str) -> bool:
        return " running" in log


class Mosquitto(StockMosquitto):
    """Keeps sessions across a clean restart, and queues without limit. The default confirms and drops past 1,000."""

    SETTINGS = ("persistence true", "max_queued_messages 0", "set_tcp_nodelay true")


class NatsServer(Peer):
    """nats-server with JetStream."""

    PROTOCOLS = ("nats",)

    @property
    def version(self) -> str:
        return version_of("nats", self._age)

    def _install(self) -> Path:
        return nats_program(self._age)

    def _spawn(self) -> Process:
        file = self._write(
            "nats.conf", f'listen: "127.0.0.1:{self.port()}"', f'jetstream {{store_dir: "{self.folder}"}}', self.config
        )
        return Process([self._program, "--config", file], self._log)

    def _has_started(self, log: str) -> bool:
        return "Server is ready" in log
