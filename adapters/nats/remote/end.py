"""What the four kinds of end on a NATS server share."""

import re
from contextlib import suppress
from functools import partial
from typing import Final

from adapters.link.checkpoints import LocalSite
from adapters.link.contract import EndLocation, LinkError
from adapters.link.specs import DestinationSpec, Remote, RemoteUrl, SourceSpec
from adapters.nats.codec import Publish
from adapters.nats.headers import EMPTY_BLOCK
from adapters.nats.remote.connection import NatsClient
from adapters.nats.remote.library import NoGreeting
from adapters.transport.client_end import ClientEnd, RemoteState
from broker.model.settings import TOPIC_EXCHANGE

# A publish to one of these is a command to the server, made with the link's rights.
RESERVED_SUBJECTS: Final = (b"$JS.", b"$JSC.", b"$SYS.", b"$NRG.")

SERVER_RECORD: Final = "server record"  # as the cause of a drop

_COMMAND_LINE: Final = re.compile(rb"\r\n[ \t]*(?!Nats-Msg-Id:)(?i:nats-)[^\r\n]*")


class ReconnectState(RemoteState):
    """What the ends on one NATS server share, and how they connect to it."""

    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        super().__init__(remote, local_site)
        self._tls_first: set[RemoteUrl] = set()  # these greet only after the TLS handshake

    @property
    def has_sources(self) -> bool:
        return bool(self.local_site.sources.get(self.remote.name))

    async def connect(self, link: str) -> NatsClient:
        """Raises LinkError."""
        name = f"crossdock {self.local_site.site}/{link}"

        async def dial_both_ways(url: RemoteUrl) -> NatsClient:
            client = partial(NatsClient, self.remote, url, self.goodbyes, name, self._tls_first)
            try:
                return await client().open()
            except NoGreeting as error:
                with suppress(NoGreeting):
                    return await client().open()
                raise error

        return await self.failover.first_working(dial_both_ways)


def without_commands(block: bytes) -> bytes:
    """Headers such as `Nats-Rollup` steer one publish. Passed on, they would purge a stream or be refused by it."""
    if block:
        block = _COMMAND_LINE.sub(b"", block)
    return b"" if block == EMPTY_BLOCK else block


def is_delete_marker(publish: Publish) -> bool:
    """A stream writes one when it removes a subject's last message."""
    return not publish.body and b"\r\nNats-Marker-Reason:" in publish.headers


class NatsEnd(ClientEnd[NatsClient]):
    """A source or a destination. Each has its own connection, so that a refusal or a backlog touches one link only."""

    def __init__(self, state: ReconnectState, spec: SourceSpec | DestinationSpec) -> None:
        super().__init__(spec.link)
        self.state = state
        self.place = EndLocation(state.remote.name, "", spec.stream or TOPIC_EXCHANGE)
        self._stream = spec.stream or ""  # core NATS has none

    async def connect(self) -> None:
        self.own(await self.state.connect(self.link))

    def denied(self, subject: str, error: LinkError) -> None:
        self.connection.fail(error)
