"""The server of each protocol that runs over a plain connection or a WebSocket."""

import importlib
from pathlib import Path

import adapters
from adapters.transport.tcp import Server
from broker.core import Broker
from gateway.routes.model import Protocol


def make_servers(broker: Broker) -> dict[Protocol, Server]:
    """All of them, listened for or not: each decodes the messages and keeps the sessions that its clients left."""
    servers: dict[Protocol, Server] = {}
    for protocol in Protocol:
        name = protocol.value
        if protocol is not Protocol.HTTP and (Path(adapters.__file__).parent / name / "server.py").exists():
            servers[protocol] = getattr(importlib.import_module(f"adapters.{name}.server"), f"{name.title()}Server")(
                broker
            )
    return servers
