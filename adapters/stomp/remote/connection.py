"""One connection to a STOMP broker. stomp.py writes the frames, and our own decoder reads them."""

import asyncio
import re
from collections.abc import Mapping
from typing import Final, Protocol

from adapters.link.contract import LinkError
from adapters.link.specs import Remote, RemoteUrl
from adapters.stomp.codec import HEARTBEAT, NAME_ESCAPES, V1_1, V1_2, Frame, StompError, has_special, header_lines
from adapters.stomp.remote.descriptor import StompOptions
from adapters.stomp.remote.dialects import ARTEMIS, CLASSIC
from adapters.stomp.remote.library import FrameBuffer, frame_decoder
from adapters.transport.client import ClientConnection, Goodbyes, Owner, peer_text

_OWN_RECEIPT: Final = "crossdock"
_GOODBYE_RECEIPT: Final = "crossdock-goodbye"
_match_heartbeats: Final = re.compile(r"\s*([0-9]{1,9})\s*,\s*([0-9]{1,9})\s*").fullmatch
_find_line_break: Final = re.compile(r"[\r\n\0]").search
_find_login: Final = re.compile(r"password|login|credential|access refused|authenticat", re.IGNORECASE).search
_QUOTED_MESSAGE: Final = re.compile(r"\w+Message\[.*", re.DOTALL)


class StompOwner(Owner, Protocol):
    def received(self, frames: list[Frame]) -> None: ...


def error_text(frame: Frame) -> str:
    """Without the stack trace that Classic adds, or the whole message that Artemis quotes."""
    summary = _QUOTED_MESSAGE.sub("", frame.headers.get("message", "")).strip()
    detail = " ".join(frame.body[:2000].decode(errors="replace").partition("\n\tat ")[0].split())
    return peer_text(summary if summary and (summary in detail or not detail) else f"{summary}: {detail}".strip(": "))


class StompClient(ClientConnection[StompOwner]):
    """One connection to a STOMP broker. Frames are gathered until `flush`."""

    def __init__(self, remote: Remote, url: RemoteUrl, goodbyes: Goodbyes, client_id: str | None) -> None:
        if _find_line_break(f"{url.user}{url.password}{url.vhost}"):
            raise LinkError("a STOMP login cannot hold a line break")
        super().__init__(remote, url, goodbyes)
        self.server = ""  # its name and version
        self.session = ""  # the broker's name for this connection
        self._client_id = client_id
        self._decoder = frame_decoder()
        self._buffer = FrameBuffer(url)
        self._stomp = self._buffer.writer(StompOptions.of(remote).version or f"{V1_1},{V1_2}")
        self._greeted: asyncio.Future[None] = self._loop.create_future()
        self._version = V1_2
        self._peer_beats = False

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
        if has_special("".join(headers)):  # stomp.py escapes only values
            headers = {name.translate(NAME_ESCAPES[self._version]): value for name, value in headers.items()}
        headers["content-length"] = str(len(body))  # also for none, or ActiveMQ would make it a text message
        self._stomp.send(destination, body, headers=headers)

    def send_text(self, destination: str, headers: dict[str, str], text: str) -> None:
        """Without a `content-length`, which makes it a text message."""
        lines = header_lines({"destination": destination, **headers}, self._version)
        self._buffer.send(b"SEND\n%b\n%b\0" % (lines, text.encode()))

    def flush(self) -> None:
        if frames := self._buffer.frames:
            self.write(b"".join(frames))
            frames.clear()

    async def _log_in(self) -> None:
        # ActiveMQ allows us no lateness at all, and may itself skip one beat.
        milliseconds = max(round(self.remote.heartbeat * 1000), 2)
        headers = {"heart-beat": f"{2 * milliseconds},{milliseconds // 2}", "client-id": self._client_id}
        self._stomp.connect(self.url.user, self.url.password, headers=headers, with_connect_command=True)
        self.flush()
        await self.wait_for(self._greeted)

    def _read(self, data: bytes) -> None:
        try:
            frames = self._decoder.feed(data)
            if self.owner is not None:
                self.owner.received(frames)
            elif self.error is not None:
                if any(frame.headers.get("receipt-id") == _GOODBYE_RECEIPT for frame in frames):
                    self._hang_up()
            elif frames and not self._greeted.done():
                self._agree(frames[0])
        except StompError as error:
            self.fail(LinkError(f"the broker broke the protocol: {peer_text(str(error))}"))

    def _agree(self, greeting: Frame) -> None:
        if greeting.command != "CONNECTED":
            text = error_text(greeting)
            self.fail(LinkError(f"{'the login was refused' if _find_login(text) else 'the broker says'}: {text}"))
            return
        self.server, self._version = greeting.headers.get("server", ""), greeting.headers.get("version", "")
        if self._version not in (V1_1, V1_2):
            self.fail(LinkError("the broker speaks only STOMP 1.0, which cannot acknowledge a single message"))
            return
        self.session = greeting.headers.get("session", "")
        if self.server.startswith(CLASSIC):  # its text messages have no `content-length`, and can hold a NUL
            self._decoder.terminator = b"\0\n"
        self._stomp = self._buffer.writer(self._version)
        offered = _match_heartbeats(greeting.headers.get("heart-beat", ""))
        theirs, ours = int(offered[1]) / 1000 if offered else 0, self.remote.heartbeat
        self._peer_beats, slower = theirs > 0, max(ours, theirs)
        self._heartbeat.start(beat_every=ours / 2, silent_after=2 * slower, dead_after=3 * slower)
        self._greeted.set_result(None)

    def _beat(self) -> None:
        if self._peer_beats:
            self._buffer.send(HEARTBEAT)
        else:  # the one harmless thing that every broker must answer
            self._stomp.begin(_OWN_RECEIPT)
            self._stomp.abort(_OWN_RECEIPT, receipt=_OWN_RECEIPT)
        self.flush()

    def _say_goodbye(self) -> None:
        self._stomp.send_frame("DISCONNECT", {"receipt": _GOODBYE_RECEIPT})
        self.flush()
