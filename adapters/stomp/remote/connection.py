"""One connection to a STOMP broker: stomp.py's protocol over a transport on our event loop.

Its own transport blocks in `send` and `connect`, calls listeners on a thread, and on a full buffer never notices that
heartbeats have stopped.
"""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final, Protocol, cast

from stomp.protocol import Protocol11, Protocol12  # type: ignore[import-untyped]
from stomp.transport import BaseTransport  # type: ignore[import-untyped]

from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteUrl
from adapters.stomp.codec import HEARTBEAT, V1_1, V1_2, Frame, StompError, header_lines
from adapters.stomp.remote.dialects import ARTEMIS, CLASSIC
from adapters.stomp.remote.frames import FrameReader
from adapters.transport.client import CONNECTION_LOST, peer_text, tls_context
from adapters.transport.heartbeat import Heartbeat

_GOODBYE_SECONDS: Final = 1.0
_OWN_RECEIPT: Final = "crossdock"
_match_heartbeats: Final = re.compile(r"\s*([0-9]{1,9})\s*,\s*([0-9]{1,9})\s*").fullmatch
_find_line_break: Final = re.compile(r"[\r\n\0]").search
_find_login: Final = re.compile(r"password|login|credential|access refused|authenticat", re.IGNORECASE).search
_has_special: Final = re.compile(r"[\n\r:\\]").search
_QUOTED_MESSAGE: Final = re.compile(r"\w+Message\[.*", re.DOTALL)
_NAME_ESCAPES: Final = str.maketrans({"\n": "\\n", ":": "\\c", "\\": "\\\\", "\r": "\\r"})


class Broken(LinkError):
    """The connection ended without a word, perhaps over something we sent."""


class Owner(Protocol):
    def received(self, frames: list[Frame]) -> None: ...
    def progressed(self) -> None: ...
    def lost(self, error: LinkError) -> None: ...


def error_text(frame: Frame) -> str:
    """Without the stack trace that Classic adds, or the whole message that Artemis quotes."""
    summary = _QUOTED_MESSAGE.sub("", frame.headers.get("message", "")).strip()
    detail = " ".join(frame.body[:2000].decode(errors="replace").partition("\n\tat ")[0].split())
    return peer_text(summary if summary and (summary in detail or not detail) else f"{summary}: {detail}".strip(": "))


class _Outbox(BaseTransport):  # type: ignore[misc]  # stomp.py has no types
    def __init__(self, url: RemoteUrl) -> None:
        super().__init__(auto_decode=False)
        self.vhost = url.vhost
        self.current_host_and_port = (url.host, url.port)
        self.frames: list[bytes] = []

    def send(self, encoded_frame: bytes) -> None:
        self.frames.append(encoded_frame)


class StompClient(asyncio.Protocol):
    """Frames are gathered until `flush`."""

    _outbox: _Outbox
    _stomp: Any

    def __init__(self, remote: Remote, owner: Owner, goodbyes: set[asyncio.Task[None]]) -> None:
        self.server = ""  # its name and version
        self.session = ""  # the broker's name for this connection
        self._remote = remote
        self._owner = owner
        self._goodbyes = goodbyes
        self._reader = FrameReader()
        self._transport: asyncio.Transport | None = None
        self._heartbeat: Heartbeat | None = None
        self._greeting: asyncio.Future[Frame | LinkError] = asyncio.get_running_loop().create_future()
        self._gone = asyncio.Event()
        self._is_closed = False
        self._version = V1_2
        self._peer_beats = False

    @property
    def is_silent(self) -> bool:
        return self._heartbeat is not None and self._heartbeat.is_silent

    async def connect(self, url: RemoteUrl, client_id: str | None) -> "StompClient":
        try:
            if _find_line_break(f"{url.user}{url.password}{url.vhost}"):
                raise LinkError("a STOMP login cannot hold a line break")
            loop = asyncio.get_running_loop()
            await loop.create_connection(lambda: self, url.host, url.port, ssl=tls_context(self._remote, url))
            self._log_in(url, client_id)
            self._agree(await self._greeting)
        except BaseException:
            self._abort()
            raise
        return self

    def subscribe(self, destination: str, id: str, headers: Mapping[str, str], *, acks: bool = True) -> None:
        # With `client`, one acknowledgement would also remove every earlier message.
        self._stomp.subscribe(destination, id, "client-individual" if acks else "auto", headers)

    def unsubscribe(self, id: str) -> None:
        self._stomp.unsubscribe(id)

    def ack(self, id: str, subscription: str) -> None:
        """`id` is what `ack_id` gave."""
        if self._version == V1_2:
            self._stomp.ack(id)
        else:
            self._stomp.ack(id, subscription)

    def ack_id(self, frame: Frame) -> str:
        # At Artemis the two are equal, unless a publisher's own header `ack` stands first.
        uses_ack = self._version == V1_2 and not self.server.startswith(ARTEMIS)
        return frame.required("ack" if uses_ack else "message-id")

    def send(self, destination: str, headers: dict[str, str], body: bytes) -> None:
        """As a bytes message."""
        if _has_special("".join(headers)):  # stomp.py escapes only values
            escapes = _NAME_ESCAPES if self._version == V1_2 else {**_NAME_ESCAPES, ord("\r"): "\r"}
            headers = {name.translate(escapes): value for name, value in headers.items()}
        headers["content-length"] = str(len(body))  # also for none, or ActiveMQ would make it a text message
        self._stomp.send(destination, body, headers=headers)

    def send_text(self, destination: str, headers: dict[str, str], text: str) -> None:
        """Without a `content-length`, which makes it a text message."""
        lines = header_lines({"destination": destination, **headers}, self._version)
        self._outbox.send(b"SEND\n%b\n%b\0" % (lines, text.encode()))

    def flush(self) -> None:
        frames, transport = self._outbox.frames, self._transport
        if frames and transport is not None and not transport.is_closing():
            transport.write(b"".join(frames))
        frames.clear()

    def set_reading(self, on: bool) -> None:
        transport, heartbeat = self._transport, self._heartbeat
        if (
            transport is not None
            and heartbeat is not None
            and heartbeat.is_listening != on
            and not transport.is_closing()
        ):
            heartbeat.is_listening = on
            transport.resume_reading() if on else transport.pause_reading()

    def fail(self, error: LinkError) -> None:
        if not self._is_closed:
            self._abort()
            if self._heartbeat is not None:
                self._owner.lost(error)
            elif not self._greeting.done():
                self._greeting.set_result(error)

    def close(self) -> None:
        """Waits in the background for the broker to read the last acknowledgements."""
        if self._is_closed or self._heartbeat is None:
            return
        self._is_closed = True
        self._heartbeat.stop()
        self.set_reading(True)
        self._stomp.send_frame("DISCONNECT", {"receipt": _OWN_RECEIPT + "-goodbye"})
        self.flush()
        task = asyncio.get_running_loop().create_task(self._linger())
        self._goodbyes.add(task)
        task.add_done_callback(self._goodbyes.discard)

    # As the socket's protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            frames = self._reader.read(data)
            if self._is_closed:
                if any(frame.headers.get("receipt-id") == _OWN_RECEIPT + "-goodbye" for frame in frames):
                    self._gone.set()
            elif self._heartbeat is not None:
                self._heartbeat.has_heard = True
                self._owner.received(frames)
            elif frames and not self._greeting.done():
                self._greeting.set_result(frames[0])
        except StompError as error:
            self.fail(LinkError(f"the broker broke the protocol: {peer_text(str(error))}"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._gone.set()
        self.fail(Broken(CONNECTION_LOST))

    def _log_in(self, url: RemoteUrl, client_id: str | None) -> None:
        self._outbox = _Outbox(url)
        self._stomp = Protocol12(self._outbox)
        self._stomp.version = self._remote.version or f"{V1_1},{V1_2}"
        # ActiveMQ allows us no lateness at all, and may itself skip one beat.
        milliseconds = max(round(self._remote.heartbeat * 1000), 2)
        headers = {"heart-beat": f"{2 * milliseconds},{milliseconds // 2}", "client-id": client_id}
        self._stomp.connect(url.user, url.password, headers=headers, with_connect_command=True)
        self.flush()

    def _agree(self, greeting: Frame | LinkError) -> None:
        if isinstance(greeting, LinkError):
            raise greeting
        if greeting.command != "CONNECTED":
            text = error_text(greeting)
            raise LinkError(f"the login was refused: {text}" if _find_login(text) else f"the broker says: {text}")
        if self._is_closed or self._transport is None:
            raise LinkError(CONNECTION_LOST)
        self.server, self._version = greeting.headers.get("server", ""), greeting.headers.get("version", "")
        if self._version not in (V1_1, V1_2):
            raise LinkError("the broker speaks only STOMP 1.0, which cannot acknowledge a single message")
        self.session = greeting.headers.get("session", "")
        if self.server.startswith(CLASSIC):  # its text messages have no `content-length`, and can hold a NUL
            self._reader.terminator = b"\0\n"
        if self._version == V1_1:
            self._stomp = Protocol11(self._outbox)
        offered = _match_heartbeats(greeting.headers.get("heart-beat", ""))
        interval, heartbeat = int(offered[1]) / 1000 if offered else 0, self._remote.heartbeat
        self._peer_beats = interval > 0
        self._heartbeat = Heartbeat(self._transport, heartbeat, self._beat, self._owner.progressed, self._went_silent)
        self._heartbeat.peer_heartbeat = max(heartbeat, interval)

    def _beat(self) -> None:
        if self._peer_beats:
            self._outbox.send(HEARTBEAT)
        else:  # the one harmless thing that every broker must answer
            self._stomp.begin(_OWN_RECEIPT)
            self._stomp.abort(_OWN_RECEIPT, receipt=_OWN_RECEIPT)
        self.flush()

    def _went_silent(self, cause: str) -> None:
        self.fail(LinkError(cause))

    async def _linger(self) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_GOODBYE_SECONDS):
                    await self._gone.wait()
        finally:
            self._abort()

    def _abort(self) -> None:
        self._is_closed = True
        if self._heartbeat is not None:
            self._heartbeat.stop()
        if self._transport is not None:
            self._transport.abort()
