"""Connecting to another MQTT broker in the best dialect that it takes."""

import asyncio
from collections.abc import Callable
from typing import Final

from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteUrl
from adapters.mqtt.remote.connection import Dialect, DialectRefused, HungUp, MqttClient
from adapters.transport.client import Failover, tls_context

_DIALECTS: Final = {None: tuple(Dialect), "5": (Dialect.V5,), "3.1.1": (Dialect.BRIDGE, Dialect.PLAIN)}


class Dialler:
    """`on_doubt` is called when a CONNECT got no answer, and so may have begun an empty session unseen."""

    def __init__(self, remote: Remote, on_doubt: Callable[[], None]) -> None:
        self._remote = remote
        self._client_id = ""
        self._window = 0
        self._on_doubt = on_doubt
        self._failover = Failover(remote)

    async def dial(self, client_id: str, window: int) -> MqttClient:
        """`window` is the Receive Maximum to ask for, or 0 to name none."""
        self._client_id, self._window = client_id, window
        return await self._failover.first_working(self._negotiate)

    async def _negotiate(self, url: RemoteUrl) -> MqttClient:
        first, is_guess = await self._first_taken(url)
        if not is_guess:
            return first
        # Old brokers hang up on what they do not know, but so does a proxy while its broker starts. Ask once more.
        first.abort(LinkError("closed"))
        if not first.has_session:
            self._on_doubt()
        second, _ = await self._first_taken(url)
        second.has_session &= first.has_session
        return second

    async def _first_taken(self, url: RemoteUrl) -> tuple[MqttClient, bool]:
        """Also says whether a better dialect was given up without a clear refusal."""
        *better, last = _DIALECTS[self._remote.version]
        is_guess = False
        for dialect in better:
            try:
                return await self._connect(url, dialect), is_guess
            except DialectRefused:
                pass
            except HungUp:
                is_guess = True
        return await self._connect(url, last), is_guess

    async def _connect(self, url: RemoteUrl, dialect: Dialect) -> MqttClient:
        context = tls_context(self._remote, url)
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: MqttClient(self._remote, url, self._client_id, dialect, self._window),
            url.host,
            url.port,
            ssl=context,
        )
        try:
            await connection.accepted()
        except (HungUp, asyncio.CancelledError):
            connection.abort(LinkError("closed"))
            if dialect is not Dialect.V5:
                self._on_doubt()
            raise
        return connection
