"""The sending half of a link between sites, whichever of them has dialled."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from adapters.link.contract import Delivery, Feeder, LinkError, LocalHistory, Nack, NackReason, Stamp, failure_of
from adapters.site import codec, frames
from adapters.site.batches import Batcher, Rows, most_in_batch
from adapters.site.channel import Channel
from adapters.site.linked_site import LinkedSite
from adapters.site.pacing import Linger, MessageWindow
from adapters.site.parked import ParkedSerials
from adapters.site.refill import Refill
from adapters.site.settlement import Settlement
from adapters.transport.client import peer_text
from broker.api import DeliveredLog
from broker.model.history import History


class SenderListener(Protocol):
    """What a sender reports to, as a destination does."""

    def answered(self, taken: list[int], nacks: Sequence[Nack] = ()) -> None: ...
    def progressed(self) -> None: ...
    def failed(self, error: LinkError) -> None: ...


class Sender:
    """Sends what the receiver lacks, counts its answers as it does, and keeps what it has delivered.

    `terms` say what the receiver files its count under. `link` is the lasting name of a link that pushes, whose
    `SiteSender` this is. One that pulls parks at the receiver.
    """

    _feeder: Feeder

    def __init__(
        self,
        peer: LinkedSite,
        channel: Channel,
        listener: SenderListener,
        log: DeliveredLog,
        terms: str,
        sending: frames.Sending,
        position: frames.Position,
        is_federated: bool,
        link: str = "",
    ) -> None:
        parked = peer.known_peers.parked.of(link) if link else ParkedSerials()
        self._settlement = Settlement(peer, channel, log, position, self._history, parked)
        self.received = self._settlement.received
        self._peer = peer
        self._broker = broker = peer.broker
        self._channel = channel
        self._listener = listener
        self._log = log
        self._terms = terms
        self._link = link
        self._sending = sending
        self._position = position
        max_frame = peer.max_body + codec.FRAME_SLACK
        self.batcher = Batcher(
            broker, peer.bodies_out, position.partial, max_frame, is_federated, channel.wake, self._refuse_too_large
        )
        self._source: LocalHistory | None = None
        self._refill: Refill | None = None
        self._refilling: asyncio.Task[None] | None = None
        self._behind_refill: list[Delivery] = []
        self._is_open = True
        self._is_paused = False
        self._linger = Linger(peer, sending, channel.wake)
        self._window = MessageWindow(sending.window)

    def start(self, feeder: Feeder, stamp: Stamp | None, source: LocalHistory | None, unsettled: Iterable[int]) -> None:
        """A site that pulls has the stamp already."""
        if stamp is not None:
            self._channel.send(frames.Begin(stamp))
            self.batcher.most_in_batch = most_in_batch(stamp)
        log, position = self._log, self._position
        self._feeder, self._source, self._channel.supplier = feeder, source, self
        self._settlement.inherited = self.received.receipts.keys() & unsettled
        if log.meet(self._peer.card.store, self._terms, self._sending.keep_delivered) and source is not None:
            source.send_retained(with_clears=False)
        if position.count < log.record.count:
            lost = log.rewind(position.count)
            if position.count < log.record.count:
                self._skip(lost)
        log.note_settled(position.settled)
        if position.diverted != self._peer.known_peers.parked.diverted[self._link]:
            self._tell_diverted()
        # Our count is also the higher if we have gone back to before a refill that parked some.
        may_hold_received = log.record.has_gone_back or log.owed
        if may_hold_received and source is not None and (history := source.history()) is not None:
            self.received.trust_floors(history)
        if log.owed or position.count < log.record.count:
            self._refill = Refill(
                self._broker, log, feeder, source, self._settlement, self._send_owed, self._skip, self.hurry
            )
            self._refilling = asyncio.create_task(self._refill.run(position))
            self._refilling.add_done_callback(self._refilled)
        self._catch_up()
        self._adapt_window(0)
        if self._settlement.inherited:
            self.hurry()

    @property
    def unanswered(self) -> int:
        return len(self.batcher.waiting) + len(self.batcher.sent) + len(self._behind_refill)

    def keeping_up_with(self) -> int:
        """How many wait only for company or for an answer, and not for the line."""
        batcher = self.batcher
        return len(batcher.sent) + (len(batcher.waiting) if self._linger.is_on else 0)

    def send(self, deliveries: list[Delivery]) -> None:
        if not self._is_open:
            return
        # What the receiver has already is counted in its order, and so the owed come first.
        if self.received and not (self._refilling is not None and self._settlement.counts_fewer):
            deliveries = self._without_received(deliveries)
        if not (deliveries and self._is_open):
            return
        if self._refilling is None:
            self._queue(deliveries)
        else:
            self._behind_refill += deliveries
            self._peer.connection.watchers[self._watch] = None

    def hurry(self) -> None:
        """Nothing more will come until what has come is answered."""
        self._linger.is_on = False
        if self.batcher.waiting or self.batcher.sent:
            self.batcher.is_urgent = True
            self._channel.wake()

    def set_paused(self, on: bool) -> None:
        self._is_paused = on
        self._pace_refill()
        if on:
            self.hurry()

    def forget(self, serials: list[int]) -> None:
        self._settlement.inherited.difference_update(serials)
        self._catch_up()

    def parked(self, serial: int) -> None:
        is_refill = self._refill is not None and serial in self._refill.unanswered
        self._peer.known_peers.parked.add(self._link, serial, is_refill)
        if is_refill:
            self._tell_diverted()

    def handle(self, answer: frames.Answer) -> None:
        """Raises FrameError."""
        if not self._is_open:
            return
        nacks = [replace(nack, text=peer_text(nack.text)) for nack in answer.nacks]
        nacked = [nack.serial for nack in nacks]
        rows = self.batcher.answered(answer.counted, nacked)
        self._peer.saw(answer.commit)
        taken = self._keep(max(self._log.record.count, self._position.count), rows)
        for serial in nacked:
            self.batcher.unstored.pop(serial, None)
        self._finish(taken if not nacked else list(set(taken).difference(nacked)), nacks)

    def close(self) -> None:
        self._is_open, self._channel.supplier = False, None
        self._peer.connection.awaiting.discard(self)
        self._peer.connection.watchers.pop(self._watch, None)
        self.batcher.close()
        if self._refilling is not None:
            self._refilling.cancel()

    # As its channel's supplier

    def has_frame(self) -> bool:
        return self.batcher.has_frame and not self._linger.is_on

    def next_frame(self, size: int) -> bytes | None:
        return self.batcher.next_frame(size) if self.has_frame() else None

    def _queue(self, deliveries: list[Delivery]) -> None:
        batcher = self.batcher
        begins = not batcher.waiting
        batcher.add(deliveries)
        self._peer.connection.watchers[self._watch] = None
        if self._is_paused or not self._sending.is_patient:
            self.hurry()
        elif self.unanswered >= self._window.size or self._linger.is_pointless(deliveries, batcher.waiting_bytes):
            self._linger.release()
        elif begins and self._linger.is_allowed and self._refilling is None:
            self._begin_lingering()
        elif not self._linger.is_on:
            self._channel.wake()

    def _begin_lingering(self) -> None:
        """What has waited at the source, as through an outage, has lingered there."""
        self._linger.begin(0 if self.batcher.sent else self._feeder.oldest_ms())

    def _watch(self) -> None:
        """While the line works, waiting for it is progress."""
        connection, batcher = self._peer.connection, self.batcher
        if batcher.sent and not self._is_paused:
            connection.awaiting.add(self)
        else:
            connection.awaiting.discard(self)
        if batcher.waiting or self._behind_refill or self._channel.last_packet > connection.packets_confirmed:
            self._listener.progressed()
        elif not batcher.sent:
            del connection.watchers[self._watch]

    def _without_received(self, deliveries: list[Delivery]) -> list[Delivery]:
        has, receipts = self.received.has, self.received.receipts
        had = [delivery for delivery in deliveries if has(delivery.serial)]
        if not had:
            return deliveries
        rest, now = [delivery for delivery in deliveries if not has(delivery.serial)], self._broker.clock.now()
        for delivery in had:
            if (position := receipts.pop(delivery.serial, 0)) > 0:
                if not delivery.stored_at:
                    self.batcher.unstored[delivery.serial] = delivery.message
                size, stamp = len(delivery.message.body), now - delivery.age_ms
                self._keep(position - 1, Rows([delivery.serial], [delivery.stored_at], [size], [stamp]))
            else:  # nobody knows its very position, so it is not kept
                self._log.catch_up(min(self._log.record.count + 1, self._position.settled))
        serials = [delivery.serial for delivery in had]
        self._settlement.inherited.difference_update(serials)
        self._finish(serials, [])
        return rest

    def _catch_up(self) -> None:
        if self._is_open:
            self._settlement.catch_up()

    def _history(self) -> History | None:
        history = None if self._source is None else self._source.history()
        if history is None or not self._log.owed:
            return history
        return replace(history, done=[]) if self._refill is None else self._refill.without_owed(history)

    def _keep(self, position: int, rows: Rows) -> list[int]:
        """These follow `position`. Returns their serials."""
        if not rows:
            return []
        serials, addresses = rows.serials, rows.addresses
        if unstored := self.batcher.unstored:
            for at, serial in enumerate(serials):
                if (message := unstored.pop(serial, None)) is not None and self._log.is_keeping:
                    addresses[at] = self._log.place(message)
        self._settlement.count(position, rows)
        return serials

    def _finish(self, taken: list[int], nacks: list[Nack]) -> None:
        count = len(taken) + len(nacks)
        if self._refill is not None and self._refill.unanswered:
            taken, nacks = self._refill.answered(taken, nacks)
        if taken or nacks:
            self._listener.answered(taken, nacks)
        if not self._is_open:
            return
        self._listener.progressed()
        self._adapt_window(count)
        if self._linger.is_on and not self.batcher.sent:
            self._begin_lingering()
        self._catch_up()
        self._settlement.plan()

    def _refuse_too_large(self, serial: int, size: int) -> None:
        text = f"too large: {size} bytes with its headers, for site {self._peer.card.site}"
        nack = Nack(serial, NackReason.REFUSED, text)
        asyncio.get_running_loop().call_soon(lambda: self._finish([], [nack]) if self._is_open else None)

    def _adapt_window(self, answered: int) -> None:
        if self._window.adapt(self._broker.clock.now(), answered):
            self.batcher.set_window(self._window.size)
            self._pace_refill()
            self._feeder.set_window(self._window.size)

    # Refilling

    def _refilled(self, task: asyncio.Task[None]) -> None:
        if not self._is_open:
            return
        if (error := failure_of(task, f"to site {self._peer.card.site}")) is not None:
            self._listener.failed(error)
            return
        while behind := self._behind_refill:  # settling some may bring more, which must not overtake the rest
            self._behind_refill = []
            if (rest := self._without_received(behind) if self.received else behind) and self._is_open:
                self._queue(rest)
        self._refilling = None
        self._catch_up()
        self.hurry()

    def _pace_refill(self) -> None:
        if self._refill is not None:
            self._refill.set_window(0 if self._is_paused else self._window.size)

    def _send_owed(self, delivery: Delivery) -> None:
        if not (self.batcher.waiting or self.batcher.sent):  # a connection may be cut before any answer comes
            self._settlement.plan()
        if len(delivery.message.body) > self._peer.max_body:
            self._refuse_too_large(delivery.serial, len(delivery.message.body))
        else:
            self._queue([delivery])

    def _tell_diverted(self) -> None:
        """A parked refill has left its source long ago, so a restore of this site would not bring it back."""
        frame = frames.Diverted(self._peer.known_peers.parked.diverted[self._link])
        self._broker.after_commit(partial(self._channel.send, frame))

    def _skip(self, lost: int) -> None:
        """The log's count has jumped over a gap. `lost` of its messages had not been counted before."""
        if lost:
            self._feeder.receiver_lost(lost, self._log.owed)
        if self._source is not None:
            self._source.send_retained(with_clears=True)
        self._broker.after_commit(partial(self._channel.send, frames.Skip(self._log.record.count)))
