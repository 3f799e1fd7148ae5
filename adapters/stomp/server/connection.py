"""One STOMP client: its login, its frames in order, its receipts after the commit, and its end."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Final

from adapters.stomp.codec import HEARTBEAT, V1_0, VERSIONS, Decoder, Frame, StompError, encode, is_number, shown
from adapters.stomp.convert import to_message
from adapters.stomp.destinations import TEMP_QUEUE, Destination, Kind, parse_destination
from adapters.stomp.server.declarations import declare_named_queue
from adapters.stomp.server.subscriptions import Subscriptions
from adapters.stomp.server.transactions import Transaction, TransactionBudget, Transactions
from adapters.transport.connection import Connection
from adapters.transport.connections import CloseReason
from broker.api import Broker, CancelReason, PublishResult, Session
from broker.model.errors import Inequivalent, Reason, Refused
from broker.model.identity import Credentials
from broker.model.memory_cost import memory_cost
from broker.model.message import Message
from broker.model.settings import TOPIC_EXCHANGE
from broker.model.x_arguments import inequivalent

_BODY_BEFORE_LOGIN: Final = 1024
_FASTEST_BEAT_MS: Final = 1000
_BEATS_MISSED: Final = 2
_KNOWN_DESTINATIONS: Final = 256
_KNOWN_DESTINATION_LENGTH: Final = 300
_RECEIPT_COST: Final = 60
_OWED_BYTES: Final = 1 << 20  # of receipts that wait; beyond this, parsing waits too


class StompConnection:
    """The STOMP side of one client's connection."""

    _session: Session
    _subscriptions: Subscriptions

    def __init__(self, broker: Broker, budget: TransactionBudget, connection: Connection, vhost: str) -> None:
        self._broker = broker
        self._connection = connection
        self._vhost = vhost
        self._decoder = Decoder(_BODY_BEFORE_LOGIN)
        self._transactions = Transactions(budget)
        self._is_logged_in = False
        self._is_ending = False
        self._destinations: dict[str, Destination] = {}
        self._receipts: list[str] = []  # earned, and not yet waiting for a commit
        self._owed_bytes = 0
        self._refused, self._refuser = 0, ""
        self._after_postponed: list[Callable[[], None]] | None = None  # follows the last postponed publish

    # For the connection

    def parse(self, data: bytes) -> int:
        decoder, connection, position = self._decoder, self._connection, 0
        while not connection.is_held and not self._is_ending:
            receipt = None
            try:
                frame = decoder.read(data, position)
                position = decoder.position
                if frame is None:
                    break
                receipt = frame.headers.pop("receipt", None)
                if frame.command == "SEND" and self._is_logged_in:
                    self._send(frame, receipt)
                else:
                    self._act(frame, receipt)
            except (StompError, Refused) as error:
                if decoder.unfinished is not None:
                    receipt = decoder.unfinished.headers.get("receipt")
                self._in_turn(partial(self._fail, _cause(error), receipt), last=True)
                position = len(data)
        self._await_commit()
        connection.unfinished, connection.announced = (0, 0) if self._is_ending else decoder.progress()
        return len(data) if self._is_ending else position

    def congested(self, on: bool) -> None:
        if self._is_logged_in:
            self._subscriptions.set_paused(on or self._is_ending)

    def blocked(self, reason: str) -> None:
        """STOMP has no frame for this: the client sees only that its receipts are late."""
        self._after_postponed = None

    def beat(self) -> None:
        if not self._connection.is_congested:
            self._connection.send(HEARTBEAT)

    def expelled(self, reason: CloseReason) -> None:
        silence = "no heartbeat arrived in time" if self._is_logged_in else "no CONNECT arrived in time"
        self._send_error(silence if reason is CloseReason.SILENT else self._connection.farewell, {})

    def closed(self) -> None:
        self._transactions.abort_all()
        self._decoder = Decoder(0, self._decoder.version)  # frees an unfinished body before the collector comes
        if self._is_logged_in:
            self._session.close()

    # Frames

    def _act(self, frame: Frame, receipt: str | None) -> None:
        command = frame.command
        if command in ("CONNECT", "STOMP"):
            self._connect(frame.headers)
            return
        if not self._is_logged_in:
            raise StompError(f"{command} came before CONNECT")
        if command in ("ACK", "NACK"):
            ack = self._subscriptions.read_ack(frame)
            if "transaction" in frame.headers:
                self._transactions.add_ack(frame.headers["transaction"], ack)
            else:
                self._subscriptions.settle(ack)
        elif command == "SUBSCRIBE":
            self._subscriptions.subscribe(frame)
        elif command == "UNSUBSCRIBE":
            self._subscriptions.unsubscribe(frame)
        elif command == "BEGIN":
            self._transactions.begin(frame.required("transaction"))
        elif command == "ABORT":
            self._transactions.end(frame.required("transaction"))
        elif command == "COMMIT":
            transaction = self._transactions.end(frame.required("transaction"))
            obstacle = partial(self._session.first_obstacle, transaction.messages)
            if transaction.messages and self._connection.must_wait(obstacle):
                self._postpone(partial(self._commit, transaction, receipt), transaction.cost, receipt)
            else:
                self._commit(transaction, receipt)
            return
        elif command == "DISCONNECT":
            self._in_turn(partial(self._disconnect, receipt), last=True)
            return
        else:
            raise StompError(f"only a server may send {command}")
        self._earn(receipt)

    def _connect(self, headers: dict[str, str]) -> None:
        if self._is_logged_in:
            raise StompError("this connection has already logged in")
        self._decoder.version = _agree_on_version(headers)
        if self._decoder.version == V1_0:
            headers = {name: value.lstrip(" ") for name, value in headers.items()}
        self._connection.hold(self._log_in(headers, *_agree_on_heartbeats(headers)))

    async def _log_in(self, headers: dict[str, str], our_beat_ms: int, their_beat_ms: int) -> None:
        connection, version, session_id = self._connection, self._decoder.version, secrets.token_hex(8)
        try:
            self._session = await _open_session(self._broker, headers, connection, self._vhost)
        except Refused as refusal:
            self._fail(refusal.text, None)
            return
        connection.serve(self._session, "stomp", headers.get("client-id", ""))
        self._subscriptions = Subscriptions(
            connection, self._session, session_id, version, self._subscription_ended, self._broker.drops
        )
        self._is_logged_in = True
        self._decoder.max_body = self._session.max_message_size
        connection.established(our_beat_ms / 1000, their_beat_ms / 1000 * _BEATS_MISSED)
        agreed = {"version": version, "heart-beat": f"{our_beat_ms},{their_beat_ms}"}
        connection.send(encode(Frame("CONNECTED", {**agreed, "session": session_id, "server": "crossdock"}), version))

    def _send(self, frame: Frame, receipt: str | None) -> None:
        headers, text = frame.headers, frame.required("destination")
        del headers["destination"]
        destination = self._destinations.get(text)
        if destination is None or (destination.kind is Kind.QUEUE and not self._session.has_queue(destination.queue)):
            destination = self._open_destination(text, headers)
        transaction = None
        if headers:
            transaction = headers.pop("transaction", None)
            if "reply-to" in headers and headers["reply-to"].startswith(TEMP_QUEUE):
                headers["reply-to"] = self._subscriptions.reply_address(headers["reply-to"])
            elif "reply-to" in headers and headers["reply-to"].startswith(Kind.EXCHANGE.value):
                self._check_reply_exchange(headers["reply-to"])
            if "user-id" in headers and headers["user-id"] != self._session.identity.user:
                raise StompError(f"the header 'user-id' is {shown(headers['user-id'])}, but another user logged in")
        message = to_message(destination.exchange, destination.key, headers, frame.body)
        if transaction is not None:
            self._session.check_rights(message)  # now, or the commit would stop half way
            self._transactions.add_message(transaction, message, receipt)
        elif self._connection.must_postpone and self._connection.must_wait(partial(self._session.obstacle, message)):
            self._postpone(partial(self._publish, message, receipt), memory_cost(message), receipt)
        else:
            self._publish(message, receipt)

    def _check_reply_exchange(self, text: str) -> None:
        """The core knows only of reply addresses that are queues or topics."""
        try:
            address = parse_destination(text)
        except StompError:
            return
        if address.exchange != TOPIC_EXCHANGE:
            self._session.check_address(address.exchange, address.key)

    def _open_destination(self, text: str, headers: dict[str, str]) -> Destination:
        destination = parse_destination(text)
        if destination.kind is Kind.TEMP_QUEUE:
            raise StompError(f"{TEMP_QUEUE} is only for 'reply-to'; answer to the 'reply-to' of the request")
        if destination.kind is Kind.QUEUE:
            declare_named_queue(self._session, destination.queue, headers)
        if len(self._destinations) >= _KNOWN_DESTINATIONS:
            self._destinations.clear()
        if len(text) <= _KNOWN_DESTINATION_LENGTH:
            self._destinations[text] = destination
        return destination

    def _publish(self, message: Message, receipt: str | None) -> None:
        if self._session.publish(message) is PublishResult.REFUSED:
            self._refused, self._refuser = self._refused + 1, self._who_refused()
        if receipt is not None:
            self._check_nothing_refused()
            self._earn(receipt)

    def _who_refused(self) -> str:
        return "dedup, which was waiting for the store," if self._session.why_refused("") else "a full queue"

    def _check_nothing_refused(self) -> None:
        """A client may ask for one receipt after many messages, and take it for all of them."""
        if self._refused:
            raise StompError(f"{self._refuser} refused {self._refused} of the messages sent on this connection")

    def _commit(self, transaction: Transaction, receipt: str | None) -> None:
        """All in one step of the loop, and so in one commit of the store."""
        if receipt is not None or transaction.receipts:
            self._check_nothing_refused()
        for exchange in {message.exchange for message in transaction.messages}:
            if self._session.inspect_exchange(exchange).internal:
                raise StompError(f"cannot publish to the internal exchange {shown(exchange)}")
        refused = [self._session.publish(message) for message in transaction.messages].count(PublishResult.REFUSED)
        if refused:
            # Without the acknowledgements, whatever the refused messages were made from is delivered again.
            counts = f"{refused} of the transaction's {len(transaction.messages)} messages"
            rest = "any others were published, and nothing was acknowledged"
            raise StompError(f"{self._who_refused()} refused {counts}; {rest}")
        for ack in transaction.acks:
            self._subscriptions.settle(ack)
        for earned in (*transaction.receipts, receipt):
            self._earn(earned)

    # Order and receipts

    def _postpone(self, publish: Callable[[], None], size: int, receipt: str | None) -> None:
        following: list[Callable[[], None]] = []
        self._connection.postpone(partial(self._catch_up, publish, receipt, following), size + len(receipt or ""))
        self._after_postponed = following

    def _catch_up(self, publish: Callable[[], None], receipt: str | None, following: list[Callable[[], None]]) -> None:
        if self._is_ending:
            self._connection.count_abandoned()
            return
        try:
            publish()
        except (StompError, Refused) as error:
            self._fail(_cause(error), receipt)
            return
        for step in following:
            step()
        self._await_commit()

    def _in_turn(self, step: Callable[[], None], last: bool) -> None:
        """Take this step once no publish before it is postponed. After the `last`, nothing is parsed until then."""
        if self._after_postponed is None:
            step()
            return
        self._after_postponed.append(step)
        if last:
            self._connection.wait_for_postponed()

    def _earn(self, receipt: str | None) -> None:
        """A receipt also vouches for all frames before its own, so it never overtakes a postponed publish."""
        if receipt is None:
            return
        self._owed_bytes += len(receipt) + _RECEIPT_COST
        if self._after_postponed is None:
            self._receipts.append(receipt)
        else:
            self._in_turn(lambda: self._receipts.append(receipt), last=self._owed_bytes > _OWED_BYTES)

    def _await_commit(self) -> None:
        if self._receipts:
            self._broker.after_commit(partial(self._send_receipts, self._receipts))
            self._receipts = []
            if self._owed_bytes > _OWED_BYTES and not self._connection.is_held:
                self._connection.hold(self._broker.stored())

    def _send_receipts(self, receipts: list[str]) -> None:
        version = self._decoder.version
        for receipt in receipts:
            self._owed_bytes -= len(receipt) + _RECEIPT_COST
            self._connection.send(encode(Frame("RECEIPT", {"receipt-id": receipt}), version))

    # The end

    def _disconnect(self, receipt: str | None) -> None:
        try:
            if receipt is not None:
                self._check_nothing_refused()
        except StompError as error:
            self._fail(str(error), receipt)
            return
        self.closed()
        self._earn(receipt)
        self._end(self._connection.close)

    def _subscription_ended(self, name: str, why: CancelReason) -> None:
        self._fail(f"the subscription {shown(name)} has ended: {why.value}", None, name)

    def _fail(self, problem: str, receipt: str | None, subscription: str | None = None) -> None:
        def report() -> None:
            about = {"receipt-id": receipt, "subscription": subscription}
            self._send_error(problem, {name: value for name, value in about.items() if value is not None})
            self._connection.close(problem)

        self._end(report)

    def _end(self, close: Callable[[], None]) -> None:
        """The receipts that were earned go out first, so the client knows just which frames to send again."""
        if self._is_ending:
            return
        self._is_ending = True
        self.congested(True)
        self._await_commit()
        if self._owed_bytes:
            self._connection.hold_until_stored(close)
        else:
            close()

    def _send_error(self, problem: str, about: dict[str, str]) -> None:
        # Clients show `message` and often nothing else, so it holds the whole cause.
        headers = {"message": problem.replace("\0", " "), **about, "content-type": "text/plain"}
        if not self._is_logged_in:
            headers["version"] = ",".join(VERSIONS)
        self._connection.send(encode(Frame("ERROR", headers, problem.encode(errors="replace")), self._decoder.version))


def _cause(error: Exception) -> str:
    return str(inequivalent(error) if isinstance(error, Inequivalent) else error)


def _agree_on_version(headers: dict[str, str]) -> str:
    offered = headers.get("accept-version", V1_0)
    common = [version for version in VERSIONS if version in offered.replace(" ", "").split(",")]
    if not common:
        raise StompError(f"none of the versions {shown(offered)} is supported; use one of {', '.join(VERSIONS)}")
    return common[-1]


def _agree_on_heartbeats(headers: dict[str, str]) -> tuple[int, int]:
    """The milliseconds between our beats, and between the client's. 0 is never."""
    text = headers.get("heart-beat", "0,0")
    sends, _, expects = text.replace(" ", "").partition(",")
    if not is_number(sends) or not is_number(expects):
        raise StompError(f"the header 'heart-beat' must be two numbers, such as 10000,10000, not {shown(text)}")
    return int(expects) and max(int(expects), _FASTEST_BEAT_MS), int(sends) and max(int(sends), _FASTEST_BEAT_MS)


async def _open_session(broker: Broker, headers: dict[str, str], connection: Connection, default_vhost: str) -> Session:
    login = Credentials(
        headers.get("login"), headers.get("passcode", "").encode(), connection.address, connection.certificate
    )
    host = headers.get("host", "")
    try:
        return await broker.log_in(login, host or default_vhost)
    except Refused as refusal:
        # Many clients send the name that they dialled. Any other unknown name is more likely a mistyped vhost.
        is_dialled_name = host in ("localhost", broker.site) or "." in host or ":" in host
        if refusal.reason is not Reason.NO_VHOST or not is_dialled_name:
            raise
    return await broker.log_in(login, default_vhost)
