"""The receiving half of a link between sites, whichever of them has dialled."""

from collections.abc import Sequence
from typing import Any, Final

from adapters.link.contract import Delivery, Nack
from adapters.site import frames
from adapters.site.channel import Channel
from adapters.site.codec import FrameError, differences, serials_from
from adapters.site.linked_site import LinkedSite, check_jump
from adapters.site.parts import PartialBody
from adapters.site.receipts import Receipts

_NOTHING: Final[list[Delivery]] = []
# Far below Python's recursion limit, which the store and the next site would meet at another depth than the decoder.
_DEEPEST_HEADER: Final = 200


class Receiver:
    """Turns frames into deliveries, keeps their receipts, and answers them once those are stored.

    `store` is the one whose serials arrive, and `max_body` bounds a body that comes in parts.
    """

    def __init__(self, peer: LinkedSite, channel: Channel, receipts: Receipts, store: str, max_body: int) -> None:
        self._peer = peer
        self._broker = peer.broker
        self._channel = channel
        self._receipts = receipts
        self._max_body = max_body
        self._body = peer.bodies[channel] = peer.known_peers.parts.take(receipts.key)
        self._body_serial = -1  # of the message that has the whole of it. If that must wait, it need not cross again.
        self._last_serial = 0
        self._unanswered: list[int] = []
        self._urgent = 0  # so many of them are answered without delay
        self._counted: list[int] = []  # these two are stored, and wait for the next answer
        self._nacks: list[Nack] = []
        receipts.attach(store)
        receipts.sessions.add(self)

    def position(self) -> frames.Position:
        """The sender may be told of it after the next commit."""
        return self._receipts.position(self._body.describe())

    def handle(self, frame: frames.OnChannel) -> list[Delivery]:
        """Raises FrameError, or NoRoom for the link alone."""
        if isinstance(frame, frames.Batch):
            return self._unpack(frame)
        if isinstance(frame, frames.Part):
            self._add_part(frame)
        elif isinstance(frame, frames.Settled):
            self._peer.saw(frame.commit)
            self._receipts.forget(min(frame.count, self._receipts.record.count), frame.floors, frame.parked)
        elif isinstance(frame, frames.Skip) and (lost := frame.count - self._receipts.record.count) > 0:
            check_jump(frame.count)
            self._receipts.skip(frame.count)
            self._peer.known_peers.record_loss(self._peer.other, lost)
        elif isinstance(frame, frames.Diverted) and (lost := self._receipts.divert(frame.count)):
            self._peer.known_peers.record_loss(self._peer.other, lost)
        return _NOTHING

    def finished(self, counted: list[int], nacks: Sequence[Nack] = ()) -> None:
        """In the step that stores the messages, so that their receipts share that commit."""
        if counted:
            self._receipts.add(counted)
        if self._body_serial >= 0 and self._body_serial in counted + [nack.serial for nack in nacks]:
            self._body.clear()
            self._body_serial = -1
        self._broker.after_commit(lambda: self._stored(counted, nacks))

    def answer(self) -> None:
        counted, nacks, unanswered = self._counted, self._nacks, self._unanswered
        if not (counted or nacks):
            return
        self._counted, self._nacks, before = [], [], len(unanswered)
        if not nacks and unanswered[: len(counted)] == counted:
            del unanswered[: len(counted)]
            answer = frames.Answer(self._broker.durable_commits, len(counted))
        else:
            answered = {*counted, *[nack.serial for nack in nacks]}
            self._unanswered = [serial for serial in unanswered if serial not in answered]
            answer = frames.Answer(self._broker.durable_commits, differences(counted), nacks)
        self._urgent = max(self._urgent - before + len(self._unanswered), 0)
        self._channel.send(answer, is_awaited=False)

    def close(self) -> None:
        self._receipts.sessions.discard(self)
        self._peer.bodies_in.end(self)
        self._peer.known_peers.parts.keep(self._receipts.key, self._body)
        self._peer.bodies.pop(self._channel, None)
        self._body = PartialBody(self._peer.known_peers.parts)

    def _stored(self, counted: list[int], nacks: Sequence[Nack]) -> None:
        self._counted += counted
        self._nacks += nacks
        if self._urgent:
            self.answer()
        elif self._channel.is_open:
            self._peer.connection.soon(self.answer)

    def _add_part(self, part: frames.Part) -> None:
        if part.size > self._max_body:
            raise FrameError(f"a message is larger than {self._max_body} bytes")
        if not self._peer.bodies_in.begin(self, part.size):
            raise FrameError("too many large messages are under way")
        self._body_serial = -1
        self._body.add(part)

    def _unpack(self, batch: frames.Batch) -> list[Delivery]:
        serials, messages, ages = serials_from(batch.serials, self._last_serial), batch.messages, batch.ages_ms
        count = len(serials)
        if count != len(messages) or len(ages) not in (0, count) or (batch.has_parts and count != 1):
            raise FrameError("a batch's messages do not match its serials")
        if len(self._receipts) + len(self._unanswered) > frames.MAX_RECEIPTS:
            raise FrameError(f"more than {frames.MAX_RECEIPTS} messages are unsettled")
        for message in messages:
            if message.added:
                _check_depth(message.added)
        if batch.has_parts:
            messages[0].body, self._body_serial = self._body.whole(), serials[0]
            self._peer.bodies_in.end(self)
        self._unanswered += serials
        if batch.is_urgent:
            self._urgent = len(self._unanswered)
            self.answer()
        if not count:
            return _NOTHING
        self._last_serial = serials[-1]
        self._peer.saw(batch.commit)
        return list(map(Delivery, serials, messages, ages) if ages else map(Delivery, serials, messages))


def _check_depth(headers: dict[str, Any]) -> None:
    level: list[Any] = list(headers.values())
    for _ in range(_DEEPEST_HEADER):
        maps = [item for each in level if isinstance(each, dict) for pair in each.items() for item in pair]
        level = maps + [item for each in level if isinstance(each, list | tuple) for item in each]
        if not level:
            return
    raise FrameError(f"a message's headers are nested more than {_DEEPEST_HEADER} deep")
