"""What STOMP does not tell of ActiveMQ Artemis, asked of its management address on the link's own connection."""

import asyncio
import json
import secrets
from typing import Any, Final, NamedTuple

from adapters.link.contract import LinkError
from adapters.stomp.codec import Frame
from adapters.stomp.destinations import DestinationType
from adapters.stomp.remote.connection import StompClient

ROUTING_TYPES: Final = {DestinationType.QUEUE: "ANYCAST", DestinationType.TOPIC: "MULTICAST"}

_ADDRESS: Final = "activemq.management"
_REPLIES: Final = "replies"
SETTLE_IT: Final = "set `destination_type` to `queue` or `topic`"


class ArtemisManagement:
    """Questions to Artemis. An answer is None where it has none, or where the login lacks the permission `manage`."""

    def __init__(self, connection: StompClient, reply_address: str) -> None:
        self.is_available = False
        self.was_refused = False  # and Artemis then ends the connection
        self._connection = connection
        self._reply_address = reply_address
        self._is_starting = False
        self._questions: dict[str, asyncio.Future[Any]] = {}

    async def start(self, timeout: float) -> None:
        """Before any other use of the connection, since a refusal does not say which frame it is about."""
        self._is_starting = True
        try:
            async with asyncio.timeout(timeout):
                headers = {"subscription-type": "MULTICAST", "receipt": _REPLIES}
                self._connection.subscribe(self._reply_address, _REPLIES, headers, acks=False)
                self.is_available = bool(await self._answer_to(_REPLIES))
                self.is_available = await self.attribute("broker", "version") is not None
        except TimeoutError:  # the management address has another name
            self.is_available = False
        finally:
            self._is_starting = False

    async def attribute(self, resource: str, name: str) -> Any:
        return await self._ask(resource, {"_AMQ_Attribute": name}, ())

    async def call(self, resource: str, operation: str, *arguments: object) -> Any:
        return await self._ask(resource, {"_AMQ_OperationName": operation}, arguments)

    def takes(self, frame: Frame) -> bool:
        """Whether the frame is an answer to us."""
        headers = frame.headers
        if frame.command == "MESSAGE" and headers.get("subscription") == _REPLIES:
            has_succeeded = headers.get("_AMQ_OperationSucceeded") == "true"
            self._answer(headers.get("correlation-id", ""), _result(frame.body) if has_succeeded else None)
        elif frame.command == "RECEIPT" and headers.get("receipt-id") == _REPLIES:
            self._answer(_REPLIES, True)
        elif frame.command == "ERROR" and self._is_starting:
            self.was_refused, self.is_available = True, False
            for id in list(self._questions):
                self._answer(id, None)
        else:
            return False
        return True

    async def _ask(self, resource: str, question: dict[str, str], arguments: tuple[object, ...]) -> Any:
        if not self.is_available:
            return None
        id = secrets.token_hex(8)
        headers = {"_AMQ_ResourceName": resource, "reply-to": self._reply_address, "correlation-id": id, **question}
        self._connection.send_text(_ADDRESS, headers, json.dumps(arguments))
        return await self._answer_to(id)

    async def _answer_to(self, id: str) -> Any:
        self._questions[id] = answer = asyncio.get_running_loop().create_future()
        self._connection.flush()
        return await answer

    def _answer(self, id: str, result: object) -> None:
        if (answer := self._questions.pop(id, None)) is not None and not answer.done():
            answer.set_result(result)


def _result(body: bytes) -> object:
    try:
        return json.loads(body)[0]
    except (ValueError, LookupError, TypeError):
        return None


class AddressLookup(NamedTuple):
    """What a bare name turned out to be."""

    type: DestinationType | None  # None to send to whatever is bound to the address
    is_guess: bool = False


async def look_up(management: ArtemisManagement, name: str, *, is_source: bool) -> AddressLookup:
    """What a bare name is. Raises LinkError where any choice could lose messages."""
    routing_types = await management.attribute(f"address.{name}", "routingTypes")
    bindings = await management.attribute(f"address.{name}", "bindingNames") or []
    queue = await management.attribute(f"queue.{name}", "routingType")
    if not management.is_available:
        raise LinkError(f"Artemis does not tell this login whether {name!r} is a queue or a topic; {SETTLE_IT}")
    if routing_types is None and queue is None:
        return AddressLookup(DestinationType.QUEUE, is_guess=True)
    if is_source:
        return AddressLookup(DestinationType.TOPIC if routing_types == ["MULTICAST"] else DestinationType.QUEUE)
    if queue is not None and name not in bindings:
        raise LinkError(f"the queue {name!r} belongs to another address at Artemis; write `ADDRESS::{name}`")
    if bindings:
        return AddressLookup(DestinationType.QUEUE if bindings == [name] and queue == "ANYCAST" else None)
    if "ANYCAST" in routing_types:
        return AddressLookup(DestinationType.QUEUE)
    raise LinkError(f"{name!r} has no queue or subscriber at Artemis, which would drop what is sent; {SETTLE_IT}")


async def queue_behind(management: ArtemisManagement, destination: str) -> str | None:
    """The name of the queue that a destination stands for. An acceptor may strip a prefix."""
    name = destination.rpartition("::")[2]
    for candidate in dict.fromkeys([name, name.split("/", 2)[-1], name.removeprefix("jms.queue.")]):
        if await management.attribute(f"queue.{candidate}", "routingType") is not None:
            return candidate
    return None


async def in_delivery(management: ArtemisManagement, queue: str, session: str) -> dict[str, int | None] | None:
    """The messages that this connection has yet to acknowledge, by number, each with its type if it has one."""
    listing = await management.call(f"queue.{queue}", "listDeliveringMessagesAsJSON")
    try:
        ours = [each["elements"] for each in json.loads(listing) if f"id={session}:" in each["consumerName"]]
        return {str(message["messageID"]): message.get("type") for messages in ours for message in messages}
    except (ValueError, LookupError, TypeError):
        return None
