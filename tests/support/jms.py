"""A JMS client from each broker's own jars. `Jms.java` lists the kinds of message that it makes."""

import subprocess
from pathlib import Path

from tests.support.activemq import ActiveMQ
from tests.support.artemis import Artemis
from tests.support.install import artemis_home, debian_program


def send(server: ActiveMQ | Artemis, queue: str, kinds: list[str]) -> None:
    _run(server, "send", queue, kinds)


def take(server: ActiveMQ | Artemis, queue: str, count: int) -> dict[str, str]:
    """The content of so many messages, by their kind."""
    lines = _run(server, "take", queue, ["any"] * count).splitlines()
    return dict(line.split(" ", 2)[1:] for line in lines if line.startswith("took "))


def _run(server: ActiveMQ | Artemis, action: str, queue: str, kinds: list[str]) -> str:
    if isinstance(server, Artemis):
        jars, package, user = artemis_home() / "lib", "org.apache.activemq.artemis.jms.client", "guest"
    else:
        jars, package, user = Path("/usr/share/activemq/lib"), "org.apache.activemq", "admin"
    java = debian_program("javac", "default-jdk-headless").resolve().with_name("java")
    command = [
        *(java, "-XX:TieredStopAtLevel=1", "-cp", f"{jars}/*", Path(__file__).with_name("Jms.java")),
        *(f"{package}.ActiveMQConnectionFactory", f"tcp://127.0.0.1:{server.port('openwire')}", user, action, queue),
    ]
    ran = subprocess.run([*command, *kinds], capture_output=True, text=True, timeout=180)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout
