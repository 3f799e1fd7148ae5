"""Where a changed link would leave messages behind, skip them or repeat them. What a link keeps goes by its name."""

from collections.abc import Iterator

from adapters.link.local.queue import claimant_name
from broker.api import Broker
from broker.model.settings import Overflow
from gateway.reload.snapshot import Part
from gateway.routes.units import counted


def of_added(broker: Broker, link: Part, gone_links: list[Part]) -> Iterator[str]:
    if not (stream := _text(link, "from.stream")):
        return
    start, is_local = _text(link, "from.start"), not _text(link, "from.remote")
    vhost = broker.vhosts.get(_text(link, "from.vhost"))
    for cursor in vhost.cursors.all() if is_local and vhost is not None else ():
        if (cursor.owner, cursor.stream_name) == (claimant_name("", link.name), stream):
            yield f"link {link.name!r} has read the stream {stream!r} before, and goes on at {cursor.next}"
            return
    for gone in () if start.isdecimal() else gone_links:
        if _text(gone, "from.stream") == stream and is_local == (not _text(gone, "from.remote")):
            yield (
                f"link {link.name!r} does not take over the position of {gone.name!r} in the stream {stream!r}, "
                "so it may skip or repeat messages; `start` can say where it begins"
            )


def of_changed(old: Part, new: Part, backlog: int) -> Iterator[str]:
    def differs(*keys: str) -> bool:
        return any(_text(old, key) != _text(new, key) for key in keys)

    leaves_address = old.address and old.collects and (old.address != new.address or not new.collects)
    if differs("from.remote", "from.vhost") or leaves_address:
        yield from _left_at_remote(old)
    elif _text(new, "from.stream") and differs("from.start") and not differs("from.stream"):
        yield f"link {new.name!r} keeps its position if it has one; `start` counts only under a new name"
    if backlog and differs("to.remote", "remote") and not _text(old, "to.partition_by"):
        yield f"link {new.name!r} changes its remote, so what is in flight may arrive twice; let it drain first"
    bounds = ("buffer.max_length", "buffer.max_bytes", "buffer.overflow")
    is_buffered_there = (_text(new, "from.remote") and not new.is_spooled) or _text(new, "direction") in (
        "pull",
        "both",
    )
    drops = _text(new, "buffer.overflow") in ("", Overflow.DROP_OLDEST.value)
    if backlog and is_buffered_there and drops and differs(*bounds):
        yield f"link {new.name!r} has a backlog, and its buffer at the remote drops the oldest past its new bounds"


def of_removed(link: Part, backlog: int) -> Iterator[str]:
    has_buffer = "from.exchange" in link.settings or "exchange" in link.settings
    if backlog and has_buffer:
        yield f"link {link.name!r} leaves {counted(backlog, 'message')} in its buffer, which no other link takes over"
    yield from _left_at_remote(link)


def _left_at_remote(link: Part) -> Iterator[str]:
    if link.collects:
        yield (
            f"what link {link.name!r} made at the remote {_text(link, 'from.remote')!r} stays there with its "
            "messages, and may go on collecting"
        )


def _text(part: Part, key: str) -> str:
    return part.settings[key].text if key in part.settings else ""
