"""One client's connection, whatever its protocol: buffered input, one write a turn, back-pressure and heartbeats."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Final, Protocol

from adapters.transport.connections import CloseReason, Connections
from adapters.transport.heartbeat import Silence
from adapters.transport.input_room import FREE_BYTES, InputShare
from adapters.transport.outbox import PART_COST, Cut, Outbox, Sliced, slice_bytes
from broker.api import READING_IDS, Login, Peer, Session, first_obstacle

log = logging.getLogger("crossdock.clients")

HANDSHAKE_SECONDS: Final = 10.0
_CLOSE_SECONDS: Final = 5.0
_STALL_SECONDS: Final = 0.5  # more than this between two sweeps is a stall of our own, and no silence of the peer
_UNPARSED_BYTES: Final = 64 << 10  # read on this far while parsing is held, to notice a peer that has left
_GATHERED_BYTES: Final = 256 << 10  # more than this is written without waiting for the end of the turn
_BYTES_PER_TURN: Final = 128 << 10
_MOST_ID_READS: Final = 64  # for what is postponed; then dedup refuses what it still cannot tell
_POSTPONED_BYTES: Final = 1 << 20
_POSTPONED_OVERHEAD: Final = 600
# A peer that asks for this much more while it reads nothing is not read from either.
_UNREAD_ANSWER_BYTES: Final = 16 << 20
_LEAST_UNREAD_ANSWER_BYTES: Final = 16 << 10  # however short the room for output is


class Transport(Protocol):
    """A TCP transport or a WebSocket. It calls the `Connection`'s methods that are marked for it."""

    def write_all(self, parts: list[bytes]) -> None: ...
    def write_slice(self, data: bytes, message: Sliced, is_first: bool) -> None: ...
    def unreceived(self) -> int: ...
    def set_reading(self, on: bool) -> None: ...
    def close(self) -> None:
        """After what was written has gone out."""

    def abort(self) -> None: ...


class Handler(Protocol):
    """The protocol's side of a connection."""

    def parse(self, data: bytes) -> int:
        """Act on the whole frames at the start of `data` and return the bytes used.

        Return early once `connection.is_held`. For an unfinished frame, check its length and set `wanted` to it.
        What it keeps of unfinished messages belongs in `unfinished`, and what is known to follow in `announced`.
        """

    def congested(self, on: bool) -> None:
        """The peer has stopped or resumed reading: pause or resume its subscriptions."""

    def blocked(self, reason: str) -> None:
        """This connection's publishes have begun to be postponed, or with "" are flowing again."""

    def beat(self) -> None:
        """Send a heartbeat."""

    def expelled(self, reason: CloseReason) -> None:
        """Say goodbye, if the protocol can. The connection closes next."""

    def closed(self) -> None:
        """The last call, made once, and after all work given to `hold` has ended: close the session."""


class Connection:
    """An inbound connection, between its `Transport` and its protocol's `Handler`."""

    __slots__ = (
        "_awaits_unblocking",
        "_beat_every",
        "_beat_is_question",
        "_connections",
        "_dead_after",
        "_deadline",
        "_has_ended",
        "_has_input_ended",
        "_has_session",
        "_holds",
        "_input",
        "_input_bytes",
        "_input_share",
        "_is_draining",
        "_is_full",
        "_is_gone",
        "_is_parsing",
        "_is_reading",
        "_obstacles",
        "_outbox",
        "_output",
        "_output_bytes",
        "_postponed",
        "_postponed_bytes",
        "_reason",
        "_room",
        "_sent_while_congested",
        "_silence",
        "_slow_until",
        "_spoke",
        "_spoke_at",
        "_stalled_seconds",
        "_swept_at",
        "_transport",
        "_unreceived",
        "_unsent",
        "_withheld",
        "_withheld_progress",
        "address",
        "announced",
        "certificate",
        "farewell",
        "handler",
        "is_closed",
        "is_congested",
        "is_held",
        "is_tls",
        "is_websocket",
        "listener",
        "must_postpone",
        "output_room",
        "own_address",
        "unfinished",
        "unframed",
        "wanted",
    )  # fmt: skip

    handler: Handler

    def __init__(self, connections: Connections, transport: Transport, address: str) -> None:
        self.address = address
        self.own_address = ("", 0)  # the host and port that the peer reached; a TCP transport sets it
        self.listener: object = None  # the one that it came in by
        self.certificate: str | None = None  # the name in a verified client certificate; the transport sets it
        self.is_tls = False  # likewise
        self.is_websocket = False
        self.farewell = ""  # why it is expelled, in words for the peer
        self.wanted = 0  # how many bytes `parse` needs before it is worth calling again
        self.unfinished = 0  # the bytes that the handler keeps of messages that are not yet whole
        self.announced = 0  # those that it knows are still to come
        self.unframed = 0  # those that a WebSocket keeps of a frame
        self.output_room = connections.output
        self.is_held = False  # parsing must stop
        self.is_closed = False
        self.is_congested = False
        self.must_postpone = connections.broker.backpressure.has_obstacles  # ask `must_wait` about each publish
        self._connections = connections
        self._transport = transport
        self._input: list[bytes] = []
        self._input_bytes = 0
        self._input_share = InputShare(connections.input, self._update_reading)
        self._output: list[bytes] = []  # of this turn
        self._output_bytes = 0  # with what each part costs
        self._outbox: Outbox | None = None  # what goes before `_output`, while there is any
        self._sent_while_congested = 0
        self._unsent = 0  # the write that the socket has not taken whole
        self._unreceived = 0  # at the last sweep
        self._withheld = self._withheld_progress = 0
        self._is_full = False  # the socket
        self._is_draining = False  # since the last sweep
        self._stalled_seconds = 0.0
        self._room: asyncio.Event | None = None  # only while something waits for it
        self._holds = 0
        self._slow_until = 0.0
        self._postponed: list[Callable[[], None]] = []
        self._postponed_bytes = 0
        self._obstacles: list[Callable[[], str]] = []  # one for each that is postponed
        self._reason = ""
        self._awaits_unblocking = False
        self._is_reading = True
        self._is_parsing = False
        self._has_input_ended = False
        self._is_gone = False  # nothing more can reach the peer
        self._has_ended = self._has_session = False
        self._beat_is_question = False
        self._silence = Silence()
        self._spoke = False
        self._swept_at = self._spoke_at = connections.now()
        self._deadline = self._swept_at + HANDSHAKE_SECONDS
        self._beat_every = self._dead_after = 0.0
        connections.all.add(self)

    # For the handler

    def send(self, data: bytes) -> None:
        """Over a WebSocket, each call is one message."""
        if self._is_gone:
            return
        if not self._output:
            self._connections.flush_soon(self)
        self._output.append(data)
        size = len(data) + PART_COST
        self._output_bytes += size
        self.output_room.used += size

    def send_large(self, head: bytes, body: bytes, tail: bytes = b"", cut: Cut | None = None) -> None:
        """For a body of `LARGE_BODY` bytes or more, which is then not copied."""
        self.send_sliced(Sliced(self.output_room, head, body, tail, cut))

    def send_sliced(self, message: Sliced) -> None:
        if self._is_gone:
            message.release()
            return
        self._connections.flush_soon(self)
        self._queue_output().add(message)
        self._sent_while_congested += message.size if self._is_full else 0

    def send_counted(self, messages: list[bytes | Sliced]) -> int:
        """For what has waited elsewhere, with its bytes added to `output_room.used`. Returns their size."""
        small: list[bytes] = []
        size = 0
        for message in messages:
            if isinstance(message, bytes):
                small.append(message)
            else:
                size += self._send_joined(small) + message.size
                small = []
                self.send_sliced(message)
        return size + self._send_joined(small)

    def set_withheld(self, size: int, progress: int) -> None:
        """For output that has room, and waits for the peer's own flow control. `progress` grows as that goes on."""
        if size or self._withheld:
            self._is_draining = self._is_draining or (progress != self._withheld_progress and not self._is_full)
            self._withheld, self._withheld_progress = size, progress
            self._connections.set_full(self, (self._is_full or size > 0) and not self._is_gone)

    def flush_burst(self) -> None:
        """Write a large output now, so that congestion pauses the other consumers before each adds a burst too."""
        size, room = self._output_bytes, self.output_room
        if size > _GATHERED_BYTES or self._outbox is not None or 16 * size + 2 * room.used > room.size:
            self.flush()

    def is_overflowing(self, body: bytes = b"") -> bool:
        """So much is unsent that an at-most-once message with this body must be dropped, and counted."""
        self.flush_burst()  # a burst must not count against a peer that had no chance to read it
        room = self.output_room
        if self._is_gone or (self.is_congested and self._backlog() > room.backlog_limit()):
            return True
        return room.is_tight() and room.refuses(body)

    def must_wait_to_send(self, body: bytes, wake: Callable[[], None]) -> bool:
        """Whether the site has no room now for a message with this body. If so, `wake` is called when it may have."""
        self.flush_burst()
        return self.output_room.is_tight() and self.output_room.must_wait(body, wake)

    async def wait_for_room(self) -> bool:
        """Return once the peer keeps up with what is sent. False if nothing more can reach it."""
        self.flush_burst()
        while self.is_congested and not self._is_gone:
            self._room = self._room or asyncio.Event()
            await self._room.wait()
        return not self._is_gone

    def established(self, beat_every: float = 0, dead_after: float = 0, beat_is_question: bool = False) -> None:
        """End the handshake's time limit, and set the heartbeat in seconds. 0 is never.

        A beat is due when we have been silent. One that is a question is due when the peer has been.
        """
        if not self.is_closed:
            self._deadline, self._beat_every, self._dead_after = 0.0, beat_every, dead_after
            self._beat_is_question = beat_is_question

    def serve(
        self, session: Session, protocol: str, client: str = "", properties: dict[str, Any] | None = None
    ) -> None:
        """List the connection, slow down when the session's user publishes too fast, and end when its login does."""
        login, self._has_session = session.login, True
        login.introduce(Peer(protocol, self.address, self.is_tls, client, self.is_websocket, properties))
        login.on_excess, login.on_expiry = self._slow_down, lambda: self._dismiss(login)
        # Or a new connection for each message would get round the rate.
        if login.publishing is not None and (seconds := login.publishing.wait()):
            self._slow_down(seconds)

    def set_deadline(self, seconds: float) -> None:
        """Drop the connection after this long, unless `established` is called first."""
        if not self.is_closed:
            self._deadline = self._connections.now() + seconds

    def hold(self, work: Awaitable[object]) -> None:
        """Parse no more until this ends, then go on in order. It runs to its end even if the connection is lost."""
        self._holds += 1
        self.is_held = True
        self._connections.spawn(self._await(work))

    def hold_until_stored(self, then: Callable[[], None]) -> None:
        """Call `then` once all that was done so far is durable. Parsing waits for it, so answers keep their order."""
        self.hold(self._after_stored(then))

    def must_wait(self, obstacle: Callable[[], str]) -> bool:
        """If true, hand the publish to `postpone`. `obstacle` says why its own queues can take nothing now."""
        if not self._postponed:  # else it must not overtake them
            self._reason = self._connections.broker.backpressure.blocked or obstacle()
            if not self._reason:
                return False
        self._obstacles.append(obstacle)
        return True

    def postpone(self, publish: Callable[[], None], size: int) -> None:
        """Call `publish` once the site takes messages again. Parsing goes on meanwhile, as far as there is room."""
        if not self._postponed and self._reason == READING_IDS:
            self.hold(self._wait_for_ids())
        elif not self._postponed:
            self.handler.blocked(self._reason)
        size += _POSTPONED_OVERHEAD
        self._postponed.append(publish)
        self._postponed_bytes += size
        self._connections.postponed_bytes += size
        if self._postponed_bytes > _POSTPONED_BYTES or self._connections.is_crowded():
            self.wait_for_postponed()

    def wait_for_postponed(self) -> bool:
        """For a frame that must not overtake publishes. If true, leave the frame unparsed: it is offered again."""
        if self._postponed:
            self._awaits_unblocking = self.is_held = True
        return bool(self._postponed)

    def count_abandoned(self, number: int = 1) -> None:
        """Count postponed publishes as dropped, since their publisher has left."""
        self._connections.broker.drops.count("publisher left while blocked", "the site", number)

    def close(self, problem: str = "") -> None:
        """Send what is buffered and close. A problem is logged."""
        if self.is_closed:
            return
        if problem:
            shown = problem if problem.isprintable() else repr(problem)
            text = f"closed the connection from {self.address}: {shown}"
            log.warning("%s", text) if self._has_session else self._connections.strangers.warn(self.address, text)
        self.flush()
        if self.is_closed:  # by a handler that failed during the flush
            return
        self.is_closed = self.is_held = self._is_gone = True
        self._deadline = self._connections.now() + _CLOSE_SECONDS
        self._input, self._input_bytes = [], 0
        self._input_share.close()
        if self._postponed:
            self.count_abandoned(len(self._postponed))
            self._postponed.clear()
            self._obstacles.clear()
            self._connections.postponed_bytes -= self._postponed_bytes
        self._wake_waiting()
        if self._outbox is None:  # else once that has gone out
            self._transport.close()
        self._connections.call_soon(self._end)

    # For the transport

    def read_bytes(self) -> int:
        return self._connections.input.read_bytes(self._input_share)

    def received(self, data: bytes) -> None:
        """Without data, only `unframed` has changed."""
        self._silence.has_heard = True
        if self.is_closed or self._connections.is_closing:
            return
        if self._input and len(self._input[-1]) + len(data) < FREE_BYTES:  # a trickle would cost more than it carries
            self._input[-1] += data
        elif data:
            self._input.append(data)
        self._input_bytes += len(data)
        self._parse()

    def received_sealed(self, size: int) -> None:
        """Part of a TLS record, which a slow line can take longer to carry than a peer may stall."""
        self._input_share.note_progress(size)

    def input_ended(self) -> None:
        """What has arrived is still acted on, as a client may publish and leave without waiting."""
        self._has_input_ended = True
        self._parse()

    def lost(self) -> None:
        self._connections.all.discard(self)
        self._drop_output()
        self._wake_waiting()
        self.input_ended()
        if not self.is_closed:
            self._stop_deliveries()

    def set_congested(self, on: bool) -> None:
        """The socket has left some of a write, or has taken the rest."""
        self._is_full = on
        self._connections.set_full(self, on or self._withheld > 0)
        if not on:
            self.output_room.give_back(self._unsent)
            self._unsent, self._is_draining = 0, True
            self.flush()
        if self._is_gone or self._connections.is_closing or self._is_full == self.is_congested:
            return
        self.is_congested, self._sent_while_congested = self._is_full, 0
        self._guarded(lambda: self.handler.congested(self.is_congested))
        self._wake_waiting()
        self._update_reading()

    # For `Connections`

    def flush(self) -> None:
        if self._is_full or self._outbox is not None:
            self._flush_in_order()
        elif self._output:
            parts, size = self._output, self._output_bytes
            self._output, self._output_bytes, self._spoke = [], 0, not self._beat_is_question
            self._transport.write_all(parts)
            self.output_room.give_back(size)
            self._note_written(size)

    def stalled_output(self) -> int:
        return self._backlog() + self._withheld if self._stalled_seconds >= self._connections.stall_seconds else 0

    def cut_off(self) -> None:
        """No goodbye could reach it."""
        self._drop_output()
        if not self.is_closed:
            self._connections.count_stalled(self.address)
            self.expel(CloseReason.STALLED)
        self._transport.abort()

    def backpressure_changed(self) -> None:
        flow = self._connections.broker.backpressure
        self.must_postpone = flow.has_obstacles or bool(self._postponed)
        if not self._postponed or flow.blocked or self._connections.is_closing:
            return
        reason = first_obstacle(obstacle() for obstacle in self._obstacles)
        if reason == READING_IDS:
            self.hold(self._wait_for_ids())
        elif not reason:
            self._guarded(self._publish_postponed)
            self._parse()

    def sweep(self, now: float) -> None:
        """Enforce the deadline and the heartbeat, and send a beat if one is due."""
        seconds, self._swept_at = min(now - self._swept_at, _STALL_SECONDS), now
        is_backed_up = self.is_congested and not self._is_gone
        is_draining, self._is_draining = self._is_draining, False
        if self._is_full:
            before, self._unreceived = self._unreceived, self._transport.unreceived()
            is_draining = is_draining or self._unreceived < before
            self._update_reading()
        # A client that is stuck in a write, since we do not read, cannot read either.
        is_stalled = (self._is_full or self._withheld > 0) and not is_draining and not self._input_share.is_waiting()
        self._stalled_seconds = self._stalled_seconds + seconds if is_stalled else 0.0
        # A pause in our reading is no excuse for a peer that takes nothing of what we send.
        if self._silence.advance(seconds, self._is_reading or is_backed_up, is_draining):
            self._spoke = self._spoke or self._beat_is_question
        if self._spoke:
            self._spoke, self._spoke_at = False, now
        if self.is_closed:
            if is_draining:  # the last confirms and the goodbye may wait behind a large message on a slow line
                self._deadline = now + _CLOSE_SECONDS
            elif now > self._deadline:
                self._transport.abort()
        elif (0 < self._deadline < now and not self._holds) or 0 < self._dead_after < self._silence.seconds:
            self.expel(CloseReason.SILENT)
        elif self._input_share.needed > FREE_BYTES and self._has_input_stalled(seconds):
            self._connections.count_stalled(self.address)
            self.expel(CloseReason.STALLED)
        elif 0 < self._beat_every <= now - self._spoke_at + self._connections.SWEEP_SECONDS * 2:
            if self._beat_is_question:  # it is asked once an interval, however long the answer takes
                self._spoke_at = now
            self._guarded(self.handler.beat)

    def wind_down(self) -> None:
        """No acknowledgement is read from here on, so whatever was delivered now would be delivered twice."""
        if not self.is_closed:
            self._stop_deliveries()

    def expel(self, reason: CloseReason, why: str = "") -> None:
        if not self.is_closed:
            self.farewell = why or reason.value
            self._guarded(lambda: self.handler.expelled(reason))
            self.close("" if reason is CloseReason.SHUTDOWN else self.farewell)

    def _dismiss(self, login: Login) -> None:
        if not login.is_dismissed:
            self.expel(CloseReason.EXPIRED)
        else:
            self.expel(CloseReason.REVOKED if login.is_revoked else CloseReason.DISMISSED, login.ending)

    def _parse(self) -> None:
        if self._is_parsing or self.is_closed or self._connections.is_closing:
            return
        if not self.is_held and self._input_bytes >= max(self.wanted, 1):
            broker = self._connections.broker
            uncommitted = broker.uncommitted
            self._is_parsing, broker.workload.on_heavy = True, self._wait_for_commit
            self._guarded(self._parse_input)
            self._is_parsing, broker.workload.on_heavy = False, None
            if broker.uncommitted > max(uncommitted, broker.backpressure.commit_bytes):
                self._wait_for_commit()
        has_input = self._input_bytes + self.unfinished + self.announced + self.unframed + self._postponed_bytes > 0
        if has_input or self._input_share.needed:
            self._count_input()
        if self._has_input_ended and not self._holds:
            self.close()
        elif self.is_held or not self._is_reading or self._input_share.needed:
            self._update_reading()

    def _wait_for_commit(self) -> None:
        if not self.is_closed:
            self.hold(self._connections.broker.stored())

    def _parse_input(self) -> None:
        data = self._input[0] if len(self._input) == 1 else b"".join(self._input)
        self._input, self.wanted = [], 0
        used = self.handler.parse(data)
        self._input = [data[used:]] if used < len(data) and not self.is_closed else []
        self._input_bytes = len(data) - used if self._input else 0
        if used > _BYTES_PER_TURN and not self.is_held:
            # The loop would read a busy socket many times over before it turned to any other.
            self.hold(asyncio.sleep(0))

    def _slow_down(self, seconds: float) -> None:
        if not self._slow_until:
            self.hold(self._wait_for_rate())
        self._slow_until = self._connections.now() + seconds

    async def _wait_for_rate(self) -> None:
        while (left := self._slow_until - self._connections.now()) > 0 and not self.is_closed:
            await asyncio.sleep(min(left, self._connections.SWEEP_SECONDS))
        self._slow_until = 0.0

    async def _wait_for_ids(self) -> None:
        """That takes a moment, so the client is not told, and loses nothing if it leaves."""
        broker, reason = self._connections.broker, ""
        for _ in range(_MOST_ID_READS):
            await broker.ids_read()
            reason = broker.backpressure.blocked or first_obstacle(obstacle() for obstacle in self._obstacles)
            if reason != READING_IDS:
                break
        if self._postponed and reason in ("", READING_IDS):
            self._publish_postponed()
        elif self._postponed and self._reason == READING_IDS:
            self._reason = reason
            self.handler.blocked(reason)

    def _publish_postponed(self) -> None:
        self._connections.postponed_bytes -= self._postponed_bytes
        postponed, self._postponed, self._postponed_bytes = self._postponed, [], 0
        self.must_postpone, self._awaits_unblocking, self._obstacles = (
            self._connections.broker.backpressure.has_obstacles,
            False,
            [],
        )
        self.is_held = bool(self._holds)
        self.handler.blocked("")
        for publish in postponed:
            if self.is_closed:
                self.count_abandoned()
            else:
                publish()
        self._count_input()

    async def _after_stored(self, then: Callable[[], None]) -> None:
        await self._connections.broker.stored()
        then()

    async def _await(self, work: Awaitable[object]) -> None:
        try:
            await work
        except asyncio.CancelledError:
            self.close()
            raise
        except Exception:
            self._fail()
        finally:
            self._holds -= 1
            if self.is_closed:
                self._connections.call_soon(self._end)
        self.is_held = bool(self._holds) or self._awaits_unblocking or self.is_closed
        if self._deadline and not self.is_closed:
            # The wait was ours, such as for a password check, and must not use up the peer's time.
            self._deadline = max(self._deadline, self._connections.now() + _CLOSE_SECONDS)
        self._parse()

    def _end(self) -> None:
        if self._holds:  # a login that is under way may yet open a session
            self._stop_deliveries()
        elif not self._has_ended:
            self._has_ended = True
            self._guarded(self.handler.closed)

    def _stop_deliveries(self) -> None:
        if not self.is_congested:
            self.is_congested = True
            self._guarded(lambda: self.handler.congested(True))

    def _wake_waiting(self) -> None:
        if self._room is not None:
            self._room.set()
            self._room = None

    def _count_input(self) -> None:
        if not self.is_closed:
            unfinished = self._input_bytes + self.unfinished + self.unframed
            needed = self.unfinished + max(self.wanted, self.announced)
            self._input_share.update(unfinished, needed, self._postponed_bytes, True)

    def _has_input_stalled(self, seconds: float) -> bool:
        """Only the time in which it was read counts."""
        share, connections = self._input_share, self._connections
        if self.is_held or not self._is_reading or not (share.counted or share is connections.input.finisher):
            return False
        share.stalled_seconds += seconds
        return connections.is_input_wanted and share.stalled_seconds >= connections.stall_seconds

    def _send_joined(self, counted: list[bytes]) -> int:
        data = b"".join(counted)
        if data:
            self.output_room.give_back(len(data))
            self.send(data)
        return len(data)

    def _backlog(self) -> int:
        return self._unsent + self._output_bytes + (0 if self._outbox is None else self._outbox.size)

    def _queue_output(self) -> Outbox:
        outbox = self._outbox = self._outbox or Outbox(self.output_room)
        for part in self._output:
            outbox.add(part)
        self.output_room.used -= self._output_bytes
        self._sent_while_congested += self._output_bytes if self._is_full else 0
        self._output, self._output_bytes = [], 0
        return outbox

    def _flush_in_order(self) -> None:
        if self._output:
            self._spoke = not self._beat_is_question
            self._queue_output()
            self._update_reading()
        while self._outbox is not None and not self._is_full:
            outbox, most, self._spoke = self._outbox, slice_bytes(self.output_room), not self._beat_is_question
            first = outbox.items[0]
            if isinstance(first, bytes):
                parts = outbox.take_small(most)
                size = sum([len(part) for part in parts])
                self._outbox = outbox if outbox.items else None
                self._transport.write_all(parts)
            else:
                is_first = not first.has_begun
                if is_first and self.is_websocket:
                    first.is_text()  # while it has its body
                data = outbox.take_slice(first, most)
                size, self._outbox = len(data), outbox if outbox.items else None
                self._transport.write_slice(data, first, is_first)
            self._note_written(size)
            if self.is_closed and self._outbox is None:
                self._transport.close()

    def _note_written(self, size: int) -> None:
        """The transport keeps all of a write until the last of it has gone."""
        if self._is_full:
            self._unsent += size
            self.output_room.used += size

    def _drop_output(self) -> None:
        if self._outbox is not None:
            self._outbox.clear()
        self.output_room.give_back(self._output_bytes + self._unsent)
        self._connections.set_full(self, False)
        self._is_gone, self._is_full, self._outbox = True, False, None
        self._output, self._output_bytes, self._unsent = [], 0, 0

    def _update_reading(self) -> None:
        if self._is_gone:
            return
        is_swamped = self.is_held and self._input_bytes > _UNPARSED_BYTES
        wanted = not is_swamped and not self._asks_without_reading()
        wanted = self._input_share.may_read(wanted and not self.is_held) and wanted
        if wanted != self._is_reading:
            self._is_reading = wanted
            self._transport.set_reading(wanted)

    def _asks_without_reading(self) -> bool:
        if self._sent_while_congested <= _LEAST_UNREAD_ANSWER_BYTES:
            return False
        most = min((self.output_room.size - self.output_room.used) // 2, _UNREAD_ANSWER_BYTES)
        return min(self._sent_while_congested, self._backlog()) > max(most, _LEAST_UNREAD_ANSWER_BYTES)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception:
            self._fail()

    def _fail(self) -> None:
        log.exception("closed the connection from %s after an internal error", self.address)
        self.close()
