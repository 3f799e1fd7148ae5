"""A channel's publishes: content frames, returns, confirms and transactions."""

import struct
from functools import partial
from typing import Final

from adapters.amqp import content, frames
from adapters.amqp.content import Fields, join_properties, split_properties
from adapters.amqp.convert import from_message, to_message
from adapters.amqp.errors import AmqpError, Code, malformed, precondition_failed
from adapters.amqp.methods import Method, decode_arguments
from adapters.amqp.server.consuming import Consuming
from adapters.amqp.server.context import ChannelContext
from adapters.amqp.server.unacked import Unacked
from adapters.transport.input_room import FREE_BYTES
from broker.api import ROUTED, PublishResult
from broker.model.errors import Refused
from broker.model.memory_cost import memory_cost
from broker.model.message import Message
from broker.model.reply_addresses import DIRECT_REPLY

_HEADER_FIELDS: Final = struct.Struct(">HHQ")
_DIRECT_REPLY: Final = DIRECT_REPLY.encode()
# A frame's bookkeeping must not outweigh what it carries, however small the client makes it.
_MOST_PARTS: Final = 4096


class Publishing:
    """Serves a channel's methods for publishing, and puts each message together from its frames."""

    def __init__(self, context: ChannelContext, consuming: Consuming, unacked: Unacked) -> None:
        self.awaited = 0  # the type of the content frame that must come next, if any
        self.postponed = 0  # publishes and commits that wait for the site to take messages again
        self.is_commit_postponed = False
        self._context = context
        self._connection = context.connection
        self._session = context.session
        self._user = context.session.identity.user.encode()
        self._consuming = consuming
        self._unacked = unacked
        self._has_failed = False
        # The latest basic.publish and properties. A publisher tends to repeat them, which spares parsing them again.
        self._method = b""
        self._exchange = ""
        self._key = b""
        self._mandatory = False
        self._properties = b""
        self._fields: Fields = {}
        self._size = 0
        self._missing = 0
        self._announced = 0  # this channel's part of the connection's
        self._parts: list[bytes] = []
        self._is_confirming = False
        self._published = 0  # numbers that count from confirm.select
        self._awaiting_commit = 0
        self._confirmed = 0
        self._refused: list[int] = []
        self._transaction: list[tuple[Message, bool]] | None = None

    # Frames

    def begin(self, method: bytes) -> None:
        if method != self._method:
            self._exchange, self._key, self._mandatory, immediate = decode_arguments(Method.BASIC_PUBLISH, method)
            if immediate:
                raise AmqpError(Code.NOT_IMPLEMENTED, "immediate=true")
            self._method = method
        self.awaited = frames.HEADER

    def take_header(self, data: bytes, start: int, end: int) -> None:
        if end - start <= frames.HEADER_FIELDS_BYTES:
            raise malformed("a content header is too short")
        content_class, _, size = _HEADER_FIELDS.unpack_from(data, start)
        if content_class != frames.BASIC_CLASS:
            raise AmqpError(Code.UNEXPECTED_FRAME, f"expected a content header for class 60, not {content_class}")
        limit = self._session.max_message_size
        if size > limit:
            raise precondition_failed(f"message size {size} is larger than configured max size {limit}")
        properties = data[start + frames.HEADER_FIELDS_BYTES : end]
        if properties != self._properties:
            self._properties, self._fields = properties, split_properties(properties)
            if content.USER_ID in self._fields or content.REPLY_TO in self._fields:
                self._check_properties()
        self._size = self._missing = size
        if size:
            self.awaited = frames.BODY
            if size > FREE_BYTES:
                self._announce(size)
        else:
            self.take_body(b"")

    def take_body(self, body: bytes) -> None:
        if len(body) != self._size or self._parts:
            if not self._add_part(body):
                return
            body = b"".join(self._parts)
            self._drop_parts()
        if self._announced:
            self._announce(0)
        self.awaited = 0
        message = to_message(self._exchange, self._key, self._properties, self._fields, body)
        if self._transaction is not None:
            self._session.check_publish(message)
            self._context.client.hold_for_commit(memory_cost(message))
            self._transaction.append((message, self._mandatory))
        elif self._connection.must_postpone and self._connection.must_wait(partial(self._session.obstacle, message)):
            self.postponed += 1
            self._connection.postpone(partial(self._publish_postponed, message, self._mandatory), memory_cost(message))
        else:
            self._publish(message, self._mandatory)

    def close(self) -> None:
        self.awaited = 0
        self._drop_parts()
        self._announce(0)
        self._take_transaction()

    # Confirms

    def select_confirms(self, no_wait: bool) -> None:
        if self._transaction is not None:
            raise precondition_failed("cannot switch from tx to confirm mode")
        if not self._is_confirming:
            self._is_confirming, self._published, self._refused = True, 0, []
        if not no_wait:
            self._context.send(Method.CONFIRM_SELECT_OK)

    def confirm_after_commit(self) -> None:
        if self._is_confirming and self._published > self._awaiting_commit:
            refused, self._refused, self._awaiting_commit = self._refused, [], self._published
            self._session.after_commit(partial(self._confirm, self._published, refused))

    def _confirm(self, last: int, refused: list[int]) -> None:
        for number in refused:
            self._acknowledge(number - 1)
            self._context.send(Method.BASIC_NACK, number, False, False)
            self._confirmed = number
        self._acknowledge(last)

    def _acknowledge(self, last: int) -> None:
        if last > self._confirmed:
            self._context.send(Method.BASIC_ACK, last, last > self._confirmed + 1)
            self._confirmed = last

    # Transactions

    def select_transactions(self) -> None:
        if self._is_confirming:
            raise precondition_failed("cannot switch from confirm to tx mode")
        if self._transaction is None:
            self._transaction, self._unacked.is_transactional = [], True
        self._context.send(Method.TX_SELECT_OK)

    def commit(self) -> None:
        self._check_transactional()
        messages = [message for message, _ in self._transaction or ()]
        if messages and self._connection.must_wait(partial(self._session.first_obstacle, messages)):
            self.postponed += 1
            self.is_commit_postponed = True
            self._connection.postpone(self._commit_postponed, 0)
        else:
            self._commit()

    def roll_back(self) -> None:
        self._check_transactional()
        self._take_transaction()
        self._unacked.roll_back()
        self._context.send(Method.TX_ROLLBACK_OK)

    def _commit(self) -> None:
        """It all happens in one step of the loop, and so in one commit of the store."""
        messages = self._take_transaction()
        for message, _ in messages:
            self._session.check_publish(message)
        outcomes = [self._publish(message, mandatory) for message, mandatory in messages]
        if PublishResult.REFUSED in outcomes:
            raise precondition_failed("partial tx completion")
        self._unacked.commit()
        self._context.send_when_stored(Method.TX_COMMIT_OK)

    def _commit_postponed(self) -> None:
        self.postponed -= 1
        self.is_commit_postponed = False
        try:
            self._commit()
        except (AmqpError, Refused) as error:
            self._context.fail(error, Method.TX_COMMIT)

    def _take_transaction(self) -> list[tuple[Message, bool]]:
        messages = self._transaction
        if not messages:
            return []
        self._transaction = []
        self._context.client.hold_for_commit(-sum([memory_cost(message) for message, _ in messages]))
        return messages

    def _check_transactional(self) -> None:
        if self._transaction is None:
            raise precondition_failed("channel is not transactional")

    # One message

    def _publish(self, message: Message, mandatory: bool) -> PublishResult:
        outcome = self._session.publish(message)
        self._published += 1
        if outcome is ROUTED:
            return outcome
        if outcome is PublishResult.REFUSED and self._is_confirming:
            self._refused.append(self._published)
        elif outcome is PublishResult.UNROUTABLE and mandatory:
            self._context.send(Method.BASIC_RETURN, Code.NO_ROUTE, b"NO_ROUTE", message.exchange, message.key)
            self._context.send_content(from_message(message, self._context.client.room_for_properties)[1], message.body)
        return outcome

    def _publish_postponed(self, message: Message, mandatory: bool) -> None:
        self.postponed -= 1
        if self._has_failed or self._session.is_closed:
            self._connection.count_abandoned()
            return
        try:
            self._publish(message, mandatory)
        except Refused as error:
            self._has_failed = True
            self._context.fail(error, Method.BASIC_PUBLISH)
        if not self.postponed:
            self.confirm_after_commit()

    def _check_properties(self) -> None:
        fields = self._fields
        if fields.get(content.USER_ID, self._user) != self._user:
            claimed, user = fields[content.USER_ID].decode(errors="replace"), self._session.identity.user
            raise precondition_failed(f"user_id property set to {claimed!r} but authenticated user was {user!r}")
        if fields.get(content.REPLY_TO) == _DIRECT_REPLY:
            if self._consuming.replies is None:
                raise precondition_failed("fast reply consumer does not exist")
            fields[content.REPLY_TO] = self._consuming.replies.name.encode()
            self._properties = join_properties(fields)

    def _add_part(self, part: bytes) -> bool:
        """True once the body is whole."""
        if len(part) > self._missing:
            raise malformed(f"a message's body is longer than the {self._size} bytes that its header announced")
        self._context.client.hold(len(part))
        self._connection.unfinished += len(part)
        self._missing -= len(part)
        self._announce(self._missing)
        self._parts.append(part)
        if len(self._parts) > _MOST_PARTS and len(self._parts) * 64 > self._size - self._missing:
            self._parts = [b"".join(self._parts)]
        return not self._missing

    def _drop_parts(self) -> None:
        if self._parts:
            self._context.client.hold(self._missing - self._size)
            self._connection.unfinished -= self._size - self._missing
            self._parts = []

    def _announce(self, missing: int) -> None:
        self._connection.announced += missing - self._announced
        self._announced = missing
