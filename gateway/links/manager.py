"""All links of one site."""

from fastapi import WebSocket

from broker.core import Broker
from gateway.links.status import LinkStatus
from gateway.routes.model import Routes


class Links:
    def __init__(self, broker: Broker, routes: Routes) -> None:
        self._broker = broker

    def start(self) -> None: ...

    async def close(self) -> None: ...

    def statuses(self) -> list[LinkStatus]:
        return []

    async def accept(self, socket: WebSocket) -> None:
        await socket.close()
