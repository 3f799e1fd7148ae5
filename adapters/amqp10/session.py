"""One AMQP session: hands each frame to its link."""

from functools import partial
from typing import Any, Final

from adapters.amqp10 import frames
from adapters.amqp10.attaching import Attach
from adapters.amqp10.consuming import ConsumerLink, outcome_of
from adapters.amqp10.context import WINDOW, AmqpLink, ConnectionContext, SessionContext
from adapters.amqp10.frames import SERIAL, AmqpError, encode_error
from adapters.amqp10.publishing import PublisherLink
from adapters.amqp10_format.decode import field, items, number
from adapters.amqp10_format.encode import FALSE, TRUE, uint, ushort

_MAX_HANDLE: Final = 1023
_MOST_LINKS: Final = 4096  # of a connection


class AmqpSession:
    """An AMQP 1.0 session. Our channel and handles are the client's own numbers, so they are within its limits."""

    def __init__(self, client: ConnectionContext, channel: int, begin: list[Any]) -> None:
        self.context = SessionContext(client, channel, begin)
        self._client = client
        self._links: dict[int, AmqpLink] = {}
        self._published: set[PublisherLink] = set()
        self.context.send(frames.BEGIN, ushort(channel), uint(0), uint(WINDOW), uint(SERIAL >> 1), uint(_MAX_HANDLE))

    def take(self, code: int, fields: list[Any], body: bytes, payload_at: int) -> None:
        """An AmqpError from here ends the session."""
        if code == frames.TRANSFER:
            self._transfer(fields, body[payload_at:])
        elif code == frames.DISPOSITION:
            self._disposition(fields, body)
        elif code == frames.FLOW:
            self._flow(fields)
        elif code == frames.ATTACH:
            self._attach(Attach(self.context, fields, body))
        else:
            link = self._link(number(fields, 0))
            link.detach(closed=field(fields, 1, bool, False))
            del self._links[link.handle]
            self._client.links -= 1

    def end_read(self) -> None:
        while self._published:
            self._published.pop().settle_after_commit()

    def refresh(self) -> None:
        for link in list(self._links.values()):
            if link.is_open:
                link.refresh()

    def end(self, error: Exception | None = None) -> None:
        self.context.send(frames.END, encode_error(error))
        self.release()

    def release(self) -> None:
        self.context.is_open = False
        self._client.links -= len(self._links)
        while self._links:
            link = self._links.popitem()[1]
            if link.is_open:
                link.release()

    def _link(self, handle: int) -> AmqpLink:
        if handle not in self._links:
            raise AmqpError("session:unattached-handle", f"no link has the handle {handle}")
        return self._links[handle]

    def _attach(self, attach: Attach) -> None:
        if attach.handle in self._links:
            raise AmqpError("session:handle-in-use", f"the handle {attach.handle} is in use")
        if attach.handle > _MAX_HANDLE or self._client.links >= _MOST_LINKS:
            text = f"a session may have {_MAX_HANDLE + 1} links, and a connection {_MOST_LINKS}"
            raise AmqpError("resource-limit-exceeded", text)
        self._client.connection.hold(self._add_link(attach))

    async def _add_link(self, attach: Attach) -> None:
        if not self.context.is_open:
            return
        link = await attach.link()
        if self.context.is_open:
            self._links[link.handle] = link
            self._client.links += 1
        elif link.is_open:
            link.release()

    def _transfer(self, fields: list[Any], payload: bytes) -> None:
        link = self._link(number(fields, 0))
        self.context.count_transfer()
        if not link.is_open:
            if field(fields, 4, bool) and not field(fields, 5, bool):
                self._client.drops.count("sent on a closed link", "an AMQP 1.0 publisher")
            return
        try:
            if not isinstance(link, PublisherLink):
                raise AmqpError("illegal-state", "a transfer came on a link that the client receives from")
            self._published.add(link)
            link.take_transfer(fields, payload)
        except AmqpError as error:
            link.detach(error)

    def _flow(self, fields: list[Any]) -> None:
        was_full = self.context.is_full
        self.context.take_flow(fields)
        self.context.write()
        if (handle := number(fields, 4, -1)) >= 0:
            if (link := self._link(handle)).is_open:
                link.take_flow(fields)
        elif field(fields, 9, bool):
            self.context.send_flow()
        if was_full or self.context.is_full:
            self.refresh()

    def _disposition(self, fields: list[Any], body: bytes) -> None:
        if not field(fields, 0, bool):  # of its own publishes, which we settle first
            return
        first, is_settled = number(fields, 1), field(fields, 3, bool, False)
        last = number(fields, 2, first)
        how = outcome_of(fields[4] if len(fields) > 4 else None)
        if how is None and not is_settled:
            return
        unsettled, span = self.context.unsettled, (last - first) & SERIAL
        if span < len(unsettled):
            named = [(first + step) & SERIAL for step in range(span + 1)]
        else:
            named = [delivery for delivery in unsettled if (delivery - first) & SERIAL <= span]
        serials: dict[AmqpLink, list[int]] = {}
        for delivery in named:
            if (held := unsettled.pop(delivery, None)) is not None:
                serials.setdefault(held[0], []).append(held[1])
        for link, some in serials.items():
            if isinstance(link, ConsumerLink) and link.is_open:
                link.subscription.settle(some, how or link.default_outcome)
        if serials and not is_settled:
            answer = FALSE, uint(first), uint(last), TRUE, items(body)[4]
            self._client.session.after_commit(partial(self.context.send, frames.DISPOSITION, *answer))
