"""Messages on their way from queues to one connection: packet ids, the window, and the QoS 1 and 2 exchanges."""

import logging
from typing import Final

from adapters.mqtt import codes
from adapters.mqtt.codec import encode_ack
from adapters.mqtt.codes import MAX_PACKET_ID, PROTOCOL_ERROR, V5, ProtocolError
from adapters.mqtt.convert import qos_of
from adapters.mqtt.server.filters import ADDRESSED, UNMATCHED, Grant, SessionFilter, addressed, grant_within
from adapters.mqtt.server.sessions import RELEASED, ClientSession
from adapters.mqtt.server.writer import PublishWriter
from broker.api import CancelReason, ConsumeOptions, Entry, Outcome, Session, Subscription

log = logging.getLogger("crossdock.clients")

MAX_WINDOW: Final = 1024
# Before MQTT 5 a client cannot state its limit. Mosquitto, as a bridge, discards QoS 2 messages past this one.
_OLD_QOS_2_WINDOW: Final = 20
# A consumer's prefetch doubles while the client keeps up, so that one which has died holds little.
_FIRST_PREFETCH: Final = 32
_MAX_PREFETCH: Final = 4096
_MAX_COST: Final = 4 << 20
_CLAIMANT: Final = "mqtt"
_DUP_FLAG: Final = 8


class QueueConsumer:
    """Consumes the session's own queue, or that of a shared subscription."""

    __slots__ = ("_deliveries", "_is_paused", "done", "prefetch", "shared", "subscription")

    subscription: Subscription

    def __init__(self, deliveries: "Deliveries", shared: SessionFilter | None, prefetch: int) -> None:
        self.shared = shared
        self.prefetch = prefetch
        self.done: list[int] = []  # serials to settle
        self._deliveries = deliveries
        self._is_paused = False

    def deliver(self, entries: list[Entry]) -> None:
        self._deliveries.take(self, entries)
        if self.subscription.cost > _MAX_COST:
            self.pause()

    def pause(self) -> None:
        self._is_paused = True
        self.subscription.pause()

    def resume(self) -> None:
        if self._is_paused and self.subscription.cost <= _MAX_COST:
            self._is_paused = False
            self.subscription.resume()

    def ended(self, why: CancelReason) -> None:
        self._deliveries.lose(why)

    def hold_at_most(self, prefetch: int) -> None:
        self.prefetch = prefetch
        self.subscription.set_prefetch(prefetch)

    def settle(self, most_prefetch: int) -> None:
        subscription = self.subscription
        if self.prefetch < most_prefetch and len(subscription.held) >= self.prefetch and not subscription.owed:
            self.prefetch = min(self.prefetch * 2, most_prefetch)
            subscription.set_prefetch(self.prefetch)
        done, self.done = self.done, []
        subscription.settle(done)
        self.resume()


class Deliveries:
    """Sends one connection the messages of its queues, and follows each until it is acknowledged."""

    __slots__ = (
        "_connection",
        "_core",
        "_in_flight_changed",
        "_is_closed",
        "_is_due",
        "_kept_waiting",
        "_last_inherited",
        "_own",
        "_paged_out",
        "_pending",
        "_qos_2_window",
        "_registry",
        "_resumed",
        "_sent",
        "_session",
        "_settling",
        "_shares",
        "_waiting",
        "_window",
        "_writer",
    )  # fmt: skip

    def __init__(self, core: Session, session: ClientSession, writer: PublishWriter) -> None:
        self._connection = writer.connection
        self._registry = writer.registry
        self._core = core
        self._session = session
        self._writer = writer
        self._pending = writer.pending
        self._window = min(writer.limits.receive_maximum, MAX_WINDOW)
        self._qos_2_window = self._window if writer.limits.level == V5 else _OLD_QOS_2_WINDOW
        self._own: QueueConsumer | None = None
        self._shares: dict[bytes, QueueConsumer] = {}
        self._waiting: list[tuple[QueueConsumer, Entry]] = []
        self._kept_waiting = 0  # how many of them an earlier turn could not send
        self._paged_out: list[QueueConsumer] = []  # they have taken back what waited, since memory was short
        # Serials by packet id; None once only PUBCOMP is missing.
        self._sent: dict[int, tuple[QueueConsumer, int] | None] = {}
        self._resumed: dict[int, int] = {}  # by serial, the ids under which an earlier connection sent messages
        self._last_inherited = 0
        self._settling: list[QueueConsumer] = []
        self._in_flight_changed = False
        self._is_due = False
        self._is_closed = False

    def open_own(self) -> None:
        """Start on the session's queue, with whatever an earlier connection left unfinished."""
        session = self._session
        # A claim keeps what is in flight from expiry and overflow, also across a restart.
        consumer = self._own = self._open(
            session.queue, None, _FIRST_PREFETCH, _CLAIMANT if session.is_persistent else ""
        )
        held = consumer.subscription.held
        for packet_id, serial in session.sent_qos_2.items():
            if serial in held:
                self._resumed[serial] = packet_id
            else:
                session.sent_qos_2[packet_id], self._sent[packet_id] = RELEASED, None
                self._pending.follow(encode_ack(codes.PUBREL, packet_id))
        if held:
            self._resumed.update(
                {serial: number for serial, number in session.unacknowledged.items() if serial in held}
            )
            self._last_inherited = max(held)
            consumer.subscription.redeliver(sorted(held))

    def open_share(self, shared: SessionFilter, queue: str) -> None:
        if shared.text in self._shares:
            self._shares[shared.text].shared = shared
        else:
            self._shares[shared.text] = self._open(queue, shared, min(_FIRST_PREFETCH, self._window), "")

    def close_share(self, text: bytes) -> None:
        """What is in flight is still completed."""
        consumer = self._shares.pop(text)
        consumer.subscription.cancel()
        consumer.subscription.settle(self._unsent(consumer), Outcome.RELEASED)
        self._waiting = [item for item in self._waiting if item[0] is not consumer]
        self._kept_waiting = len(self._waiting)

    def close(self) -> None:
        """Before the core session closes, which gives back or keeps claimed whatever is still held."""
        self._is_closed = True
        self._registry.broker.backpressure.sheddable.pop(self, None)
        self._connection.output_room.waiting.pop(self.wake, None)
        self._settle()
        self._pending.seal()  # or what waits there would keep its room
        session, own = self._session, self._own
        if own is None and not self._shares and not self._sent:
            return
        unacknowledged = {
            serial: number for serial, number in self._resumed.items() if number not in session.sent_qos_2
        }
        for packet_id, item in self._sent.items():
            if item is None:
                continue
            consumer, serial = item
            if consumer is own and packet_id not in session.sent_qos_2:
                unacknowledged[serial] = packet_id
            elif consumer is not own and packet_id in session.sent_qos_2:
                # The client may have it, so no other member may.
                consumer.subscription.settle([serial], Outcome.REJECTED)
        session.unacknowledged = unacknowledged
        if own is not None:
            unsent = self._unsent(own)
            own.subscription.settle([serial for serial in unsent if serial > self._last_inherited], Outcome.RELEASED)

    # From the consumers

    def take(self, consumer: QueueConsumer, entries: list[Entry]) -> None:
        is_next = consumer is self._own and not self._waiting
        self._waiting += [(consumer, entry) for entry in entries]
        if consumer.subscription.is_redelivering:
            self._kept_waiting = len(self._waiting)
        if is_next:
            self._send_waiting()  # for the session's own queue, this makes no call into the core
        if not is_next or self._settling or self._pending.size:
            self.wake()

    def lose(self, why: CancelReason) -> None:
        connection = self._session.connection
        if connection is not None and not self._is_closed:
            self._is_closed = True
            code = codes.ADMINISTRATIVE_ACTION if why is CancelReason.QUEUE_DELETED else codes.FAILURE
            self._registry.soon(lambda: connection.end(code, why.value))

    # From the client. `flush` must follow before the loop's turn ends.

    def acknowledged(self, packet_id: int, code: int) -> None:
        if packet_id not in self._sent:
            return
        if packet_id in self._session.sent_qos_2:
            raise ProtocolError(PROTOCOL_ERROR, f"PUBACK answers the QoS 2 message {packet_id}")
        self._finish(self._sent.pop(packet_id), code)

    def recorded(self, packet_id: int, code: int) -> None:
        sent_qos_2 = self._session.sent_qos_2
        if packet_id not in self._sent:
            # One that is still to be sent again will be answered again.
            if packet_id not in sent_qos_2 and code < codes.FAILURE:
                unknown = codes.PACKET_ID_NOT_FOUND if self._writer.limits.level == V5 else codes.SUCCESS
                self._connection.send(encode_ack(codes.PUBREL, packet_id, unknown))
            return
        if packet_id not in sent_qos_2:
            raise ProtocolError(PROTOCOL_ERROR, f"PUBREC answers the QoS 1 message {packet_id}")
        self._finish(self._sent.pop(packet_id), code)
        del sent_qos_2[packet_id]  # to put it last: PUBRELs are repeated in the order of their PUBRECs
        self._in_flight_changed = True
        if code < codes.FAILURE:
            sent_qos_2[packet_id], self._sent[packet_id] = RELEASED, None
            # After a PUBREL the client takes this id for a new message, so the PUBLISH must never be repeated.
            send = self._pending.add if self._session.is_persistent else self._pending.follow
            send(encode_ack(codes.PUBREL, packet_id))

    def completed(self, packet_id: int) -> None:
        if packet_id in self._sent and self._sent[packet_id] is None:
            del self._sent[packet_id], self._session.sent_qos_2[packet_id]
            self._in_flight_changed = True

    def wake(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._registry.soon(self._flush_when_due)

    def flush(self) -> None:
        """Send what the window allows, and settle what is done."""
        if self._is_closed:
            return
        if self._waiting:
            self._send_waiting()
        self._settle()
        self._pending.seal()
        while self._paged_out and self._has_room():
            self._paged_out.pop().resume()

    def _has_room(self) -> bool:
        connection = self._connection
        if connection.is_congested or self.wake in connection.output_room.waiting:
            return False
        return len(self._sent) < self._window

    def _unsent(self, consumer: QueueConsumer) -> list[int]:
        return [entry.serial for owner, entry in self._waiting if owner is consumer] + list(consumer.subscription.owed)

    def _page_out(self) -> bool:
        """A client that reads or acknowledges nothing must not keep its next messages in memory."""
        for consumer in dict.fromkeys([item[0] for item in self._waiting]):
            consumer.pause()
            consumer.subscription.redeliver(self._unsent(consumer))
            self._paged_out.append(consumer)
        self._waiting, self._kept_waiting = [], 0
        return True

    def _flush_when_due(self) -> None:
        self._is_due = False
        try:
            self.flush()
        except Exception:
            log.exception("closed the connection from %s after an internal error", self._connection.address)
            self._connection.close()

    def _open(self, queue: str, shared: SessionFilter | None, prefetch: int, claimant: str) -> QueueConsumer:
        consumer = QueueConsumer(self, shared, prefetch)
        consumer.subscription = self._core.subscribe(queue, consumer, ConsumeOptions(prefetch, claimant=claimant))
        return consumer

    def _send_waiting(self) -> None:
        connection, room = self._connection, self._connection.output_room
        now, budget, done = self._registry.broker.clock.now(), room.batch(), 0
        for item in self._waiting:
            if budget <= 0:
                self.wake()
                break
            if room.is_tight() and not connection.is_congested and room.must_wait(item[1].message.body, self.wake):
                break
            # The queue has judged the newcomers, some of which have no time to live but may be delivered at once.
            if connection.is_congested or not self._send(item[0], item[1], now, done < self._kept_waiting):
                break
            done += 1
            budget -= item[1].cost
        del self._waiting[:done]
        self._kept_waiting = len(self._waiting)
        if self._waiting and not self._is_closed:
            self._registry.broker.backpressure.sheddable[self] = self._page_out

    def _send(self, consumer: QueueConsumer, entry: Entry, now: int, may_expire: bool) -> bool:
        """False if the window has no room for it."""
        item = consumer, entry.serial
        message, session, sent = entry.message, self._session, self._sent
        packet_id = self._resumed.get(entry.serial, 0) if self._resumed and consumer is self._own else 0
        grant = self._grant(consumer, entry)
        if packet_id:
            grant, qos, is_repeat = grant or UNMATCHED, 2 if packet_id in session.sent_qos_2 else 1, True
        elif grant is None or (may_expire and 0 < entry.expires < now):
            if grant is not None:
                self._writer.drop("expired")
            self._finish(item, codes.SUCCESS)
            return True
        else:
            qos = min(qos_of(message), grant.qos)
            is_repeat = (
                qos == 1 and consumer is self._own and (entry.redelivered or entry.serial <= self._last_inherited)
            )
        if qos and len(sent) >= (self._qos_2_window if qos == 2 else self._window):
            return False
        if packet_id:
            del self._resumed[entry.serial]
        elif qos == 2 and consumer is not self._own and session.is_persistent:
            # From here on it is this session's alone, whatever happens to the connection.
            self._core.send_to_queue(session.queue, addressed(message, grant, _time_left(entry, now)))
            self._finish(item, codes.SUCCESS)
            return True
        elif qos:
            # Derived from the serial, so that a restart finds the same id with nothing stored.
            packet_id = entry.serial % MAX_PACKET_ID + 1
            owed = self._resumed.values() if self._resumed else ()
            while packet_id in sent or packet_id in session.sent_qos_2 or packet_id in owed:
                packet_id = packet_id % MAX_PACKET_ID + 1
        flags = qos << 1 | (_DUP_FLAG if is_repeat else 0)
        packet = self._writer.encode(message, grant, flags, packet_id, _time_left(entry, now))
        if not packet:
            self._skip(item, packet_id)
            return True
        if qos:
            sent[packet_id] = item
        else:
            self._finish(item, codes.SUCCESS)
        if qos == 2:
            session.sent_qos_2[packet_id] = entry.serial
            self._in_flight_changed = True
        if qos == 2 or (entry.gated and entry.claimant):
            self._pending.add(packet)
        else:
            self._pending.follow(packet)
        return True

    def _grant(self, consumer: QueueConsumer, entry: Entry) -> Grant | None:
        message = entry.message
        if consumer.shared is not None:
            return consumer.shared.grant if consumer.shared.shows(message.key) else None
        if message.exchange.startswith(ADDRESSED):
            return grant_within(message)
        return self._session.filters.choose(message)

    def _skip(self, item: tuple[QueueConsumer, int], packet_id: int) -> None:
        if packet_id in self._session.sent_qos_2:  # an earlier connection may have delivered it, so its id is released
            self._sent[packet_id] = item
            self.recorded(packet_id, codes.SUCCESS)
        else:
            self._finish(item, codes.SUCCESS)

    def _finish(self, item: tuple[QueueConsumer, int] | None, code: int) -> None:
        if item is None:
            return
        consumer, serial = item
        if not consumer.done:
            self._settling.append(consumer)
        consumer.done.append(serial)
        if code >= codes.FAILURE:
            self._writer.drop("the client refused it")

    def _settle(self) -> None:
        if self._in_flight_changed:
            self._in_flight_changed = False
            self._session.save_in_flight()
        while self._settling:
            consumer = self._settling.pop()
            # A member of a group takes no more than it can be sent, which leaves the rest to the others.
            most = self._window if consumer.shared is not None and consumer.shared.grant.qos else _MAX_PREFETCH
            if self._shares and len(self._sent) >= self._window:
                consumer.hold_at_most(self._window)  # consumers share a full window in proportion to what each may hold
            consumer.settle(0 if self._waiting else most)


def _time_left(entry: Entry, now: int) -> int:
    return max(entry.expires - now, 0) if entry.expires else -1
