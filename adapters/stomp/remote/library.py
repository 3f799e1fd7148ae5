"""stomp.py without its sockets: it writes frames and reads headers. This is the only file that reaches inside it.

Its own transport blocks in `send` and `connect`, calls listeners on a thread, loses a frame that follows two
heartbeats, and on a full buffer never notices that heartbeats have stopped.
"""

import os
from typing import Any, Final

from adapters.link.specs import RemoteUrl
from adapters.stomp.codec import V1_1, LenientDecoder

# Without this, importing stomp.py looks up this machine's name, which can take many seconds without DNS.
_SKIP_LOOKUP: Final = "STOMP_SKIP_HOSTNAME_SCAN"
_was_set: Final = _SKIP_LOOKUP in os.environ
os.environ.setdefault(_SKIP_LOOKUP, "1")
try:
    from stomp.protocol import Protocol11, Protocol12  # type: ignore[import-untyped]
    from stomp.transport import BaseTransport  # type: ignore[import-untyped]
    from stomp.utils import parse_headers  # type: ignore[import-untyped]
finally:
    if not _was_set:
        del os.environ[_SKIP_LOOKUP]


def frame_decoder() -> LenientDecoder:
    return LenientDecoder(parse_headers)


class FrameBuffer(BaseTransport):  # type: ignore[misc]  # stomp.py has no types
    """What the library takes for its transport. It only gathers the frames."""

    def __init__(self, url: RemoteUrl) -> None:
        super().__init__(auto_decode=False)
        self.vhost = url.vhost
        self.current_host_and_port = (url.host, url.port)
        self.frames: list[bytes] = []

    def send(self, encoded_frame: bytes) -> None:
        self.frames.append(encoded_frame)

    def writer(self, version: str) -> Any:
        """The library's calls for that version of STOMP. Given several versions, its CONNECT offers them all."""
        writer = (Protocol11 if version == V1_1 else Protocol12)(self)
        writer.version = version
        return writer
