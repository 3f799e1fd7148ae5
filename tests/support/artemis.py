"""ActiveMQ Artemis, as a real process on loopback."""

import re
import subprocess
from pathlib import Path

from tests.support.install import artemis_home
from tests.support.peers import Peer
from tests.support.process import Process

_QUICK_START = "-XX:TieredStopAtLevel=1"


class Artemis(Peer):
    """With the settings that `artemis create` writes. One port speaks all its protocols, to guest/guest.

    The user plain/plain may do all but manage.
    """

    PROTOCOLS = ("stomp",)

    @property
    def url(self) -> str:
        return f"stomp://guest:guest@127.0.0.1:{self.port()}"

    def port(self, protocol: str | None = None) -> int:
        return super().port()

    def has_hidden_a_message(self) -> bool:
        """When a STOMP connection breaks, Artemis can leave unfinished the transaction in which it takes back the first
        unacknowledged message. That one is then offered to nobody. Reading the journal takes a restart.
        """
        self.stop()
        command = [self.folder / "instance/bin/artemis", "data", "print"]
        journal = subprocess.run(command, check=True, capture_output=True, timeout=180).stdout
        self.start()
        return re.search(rb"Transaction \d+ failed with these records:\n- .*;ACK;", journal) is not None

    def _install(self) -> Path:
        return artemis_home()

    def _spawn(self) -> Process:
        instance = self.folder / "instance"
        if not instance.exists():
            create = [
                *(self._program / "bin/artemis", "create", instance, "--silent", "--require-login"),
                *("--user", "guest", "--password", "guest", "--host", "127.0.0.1", "--default-port", str(self.port())),
                *("--java-memory", "768M", "--no-web", "--no-autotune", "--nio"),
                *(f"--no-{protocol}-acceptor" for protocol in ("amqp", "mqtt", "stomp", "hornetq")),
            ]
            subprocess.run(create, check=True, capture_output=True, timeout=180)
            _add_plain_user(instance / "etc")
        return Process([instance / "bin/artemis", "run"], self._log, {"JAVA_ARGS_APPEND": _QUICK_START})

    def _has_started(self, log: str) -> bool:
        return "Server is now active" in log


def _add_plain_user(folder: Path) -> None:
    for file in (folder / "artemis-users.properties", folder / "artemis-roles.properties"):
        file.write_text(file.read_text() + "\nplain = plain\n")
    settings = (folder / "broker.xml").read_text()
    (folder / "broker.xml").write_text(re.sub(r'(type="(?!manage)\w+" roles="amq)"', r'\1,plain"', settings))
