"""Where access is decided. A session asks its authorizer before every act, and each `check_` raises `Refused`."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Final
from urllib.parse import unquote, unquote_to_bytes

from broker.access.acl import EVERY_KEY, Steps, rights_of, within
from broker.federation.reply_routes import Address, reply_address
from broker.model.errors import Reason, Refused
from broker.model.identity import Identity, Right
from broker.model.message import FederationHeader, FederationKind, Message
from broker.model.names import DEAD_LETTER_BACKLOGS, MQTT_QUEUES, SITE_BUFFERS, STOMP_SUBSCRIPTIONS
from broker.model.reply_addresses import DIRECT_REPLY, real_address
from broker.model.settings import TOPIC_EXCHANGE, Binding, ExchangeSettings, ExchangeType, QueueSettings, Rate
from broker.model.topic_syntax import REST
from broker.routing.vhost import Vhost
from broker.runtime.token_bucket import TokenBucket

GENERATED: Final = "amq.gen-"

# No glob reaches a queue whose name starts so.
_PRIVATE: Final = (MQTT_QUEUES, STOMP_SUBSCRIPTIONS, SITE_BUFFERS, DEAD_LETTER_BACKLOGS)
_PRIVATE_KEYS: Final = tuple(prefix.encode() for prefix in _PRIVATE)
_UNGUESSABLE: Final = (GENERATED.encode(), DIRECT_REPLY.encode())
_INBOXES: Final = b"_INBOX."
_EXCHANGE_ADDRESS: Final = b"/exchanges/"  # passes for a queue's name, but AMQP 1.0 answers to that exchange
_SHOWN_BYTES: Final = 100
_MOST_OWN: Final = 16_000  # they need no `configure`; it is noticed when the list is next cleared out
INVITATION_SECONDS: Final = 1800.0
MAX_INVITATIONS: Final = 20_000


class UserState:
    """What all of one user's sessions share: its rates, and the reply addresses that it was given."""

    def __init__(self) -> None:
        self.sessions = 0
        self.held_back = 0  # the cost of at-most-once messages that wait for the delivery rate
        self._now = asyncio.get_running_loop().time
        self._buckets: dict[tuple[bool, Rate], TokenBucket] = {}
        self._invitations: OrderedDict[tuple[str, Address], float] = OrderedDict()  # each with its end, soonest first

    def bucket(self, is_for_publishing: bool, rate: Rate | None) -> TokenBucket | None:
        if rate is None:
            return None
        if (is_for_publishing, rate) not in self._buckets:
            self._buckets[is_for_publishing, rate] = TokenBucket(rate)
        return self._buckets[is_for_publishing, rate]

    def invite(self, vhost: str, address: Address) -> None:
        self._invitations[vhost, address] = self._now() + INVITATION_SECONDS
        self._invitations.move_to_end((vhost, address))
        if len(self._invitations) > MAX_INVITATIONS:
            self._invitations.popitem(last=False)

    def is_invited(self, vhost: str, address: Address) -> bool:
        return self._invitations.get((vhost, address), 0.0) > self._now()

    def can_be_forgotten(self) -> bool:
        invitations, now = self._invitations, self._now()
        while invitations and next(iter(invitations.values())) <= now:
            invitations.popitem(last=False)
        return not (self.sessions or invitations) and all(bucket.is_full() for bucket in self._buckets.values())


class Authorizer:
    """Decides what one session may do, by its user's grants and by what the session itself has made or been given."""

    def __init__(self, vhost: Vhost, user_state: UserState, who: Identity, client: str, is_link: bool) -> None:
        """`client` is the MQTT client id or the name of the linked site."""
        self.client = client
        self.is_link = is_link
        self.reply_queues: set[str] = set()  # the session's direct reply addresses
        self._vhost = vhost
        self._user_state = user_state
        self._own: dict[str, str | None] = {}  # by queue, the exchange that it is to be fed from
        self._own_room = 0
        self.assume(who)

    def assume(self, who: Identity) -> None:
        self.user = who.user
        self.is_restricted = who.grants is not None
        self.is_operator = who.grants is None and who.may_monitor  # an admin, the site, or anyone at an open site
        self._sites = who.sites
        self._rights = None if who.grants is None else rights_of(who.grants, self._vhost.name, who.user, self.client)

    # Names

    def adopt(self, queue: str, source: str | None) -> None:
        if len(self._own) > self._own_room:
            self._own = {name: fed for name, fed in self._own.items() if name in self._vhost.queues}
            if self.is_restricted and len(self._own) >= _MOST_OWN:
                raise Refused(Reason.DENIED, f"user {self.user!r} has too many queues of its own on this connection")
            self._own_room = 2 * len(self._own) + 16
        self._own[queue] = source

    def owns(self, queue: str) -> bool:
        return queue in self._own

    def source_of(self, queue: str) -> str | None:
        return self._own.get(queue) if self.is_restricted else None

    def may_be_site(self, site: str) -> bool:
        return any(fnmatchcase(site, allowed) for allowed in self._sites)

    def check_queue(self, right: Right | None, name: str) -> None:
        """With None, any right will do."""
        if self.is_operator or name in self._own:
            return
        if self._is_anothers(name):
            raise self._denial(right, "queue", name, "it belongs to a subscription or a link")
        if not self._allows(right, name):
            raise self._denial(right, "queue", name)

    def may_use_queue(self, right: Right | None, name: str) -> bool:
        try:
            self.check_queue(right, name)
        except Refused:
            return False
        return True

    def check_exchange(self, right: Right | None, name: str) -> None:
        if not self._allows(right, name):
            raise self._denial(right, "exchange", name)

    # Reading

    def granted(self, right: Right, exchange: str) -> list[Steps]:
        """The keys that it may read from the exchange, or write to it. Refuses if there are none."""
        if self._rights is None:
            return [EVERY_KEY]
        patterns = self._rights.patterns(right, exchange, self._is_topic(exchange))
        if not patterns:
            raise self._denial(right, "exchange", exchange)
        return patterns

    def readable(self, exchange: str, pattern: bytes, narrow: bool) -> list[bytes]:
        """The pattern itself or, if it may be narrowed, its granted parts."""
        if self._rights is None or self._rights.matches_key(Right.READ, exchange, pattern):
            return [pattern]
        parts = within(pattern, self.granted(Right.READ, exchange))
        if parts != [pattern] and not (narrow and parts):
            raise self.pattern_denial(Right.READ, exchange, [pattern])
        return parts

    def check_source(self, binding: Binding) -> None:
        self.readable(binding.source, REST if binding.every else binding.key, False)

    def check_destination(self, binding: Binding) -> None:
        if binding.to_exchange:
            self._check_any_key(binding.destination, "a binding to it")
        else:
            self.check_queue(Right.WRITE, binding.destination)

    def may_hear(self, exchange: str, message: Message) -> bool:
        rights = self._rights
        if rights is None:
            return True
        if (
            self.is_link
            and message.federation_header is not None
            and message.federation_header.kind is FederationKind.REPLY
        ):
            # A site chooses its reply addresses freely, so it could name one in order to listen in.
            if message.key.startswith(_INBOXES if message.exchange else _UNGUESSABLE):
                return True
            exchange = message.exchange
        elif self.is_link and message.exchange != exchange and not self._is_fed(exchange):
            exchange = message.exchange  # the link once had another source
        is_topic = self._is_topic(exchange)
        return rights.allows_key(Right.READ, exchange, is_topic, message.key) or any(
            rights.allows_key(Right.READ, exchange, is_topic, key) for key in message.more_keys
        )

    def may_hear_answer(self, request: Message) -> bool:
        if self._rights is None or (address := reply_address(request)) is None:
            return True
        return self.may_hear(
            address[0], Message(*address, b"", federation_header=FederationHeader("", 0, 0, FederationKind.REPLY))
        )

    def note_given(self, message: Message) -> None:
        """Whoever is given a request may answer it."""
        if self._rights is not None and (address := reply_address(message)) is not None:
            self._user_state.invite(self._vhost.name, address)

    # Writing

    def check_message(self, message: Message) -> None:
        if self._rights is None:
            return
        exchange, key = real_address(message.exchange, message.key)
        if not self._may_write(exchange, key) and (message.retain or not self._is_invited(exchange, key)):
            raise self._write_denial(exchange, key)
        for further in message.more_keys:
            if not self._may_write(exchange, further):
                raise self._write_denial(exchange, further)
        self.check_reply_address(message)

    def may_publish(self, exchange: str, key: bytes) -> bool:
        return self._may_write(*real_address(exchange, key))

    def check_address(self, exchange: str, key: bytes) -> None:
        exchange, key = real_address(exchange, key)
        if not self._may_write(exchange, key) and not self._is_invited(exchange, key):
            raise self._write_denial(exchange, key)

    def check_reply_address(self, message: Message) -> None:
        """Or a responder could be made to write where the requester may not."""
        if self._rights is None or (address := reply_address(message, any_length=True)) is None:
            return
        exchange, key = real_address(*address)
        names_exchange = not exchange and key.startswith(_EXCHANGE_ADDRESS)
        if names_exchange:
            name, _, rest = key.removeprefix(_EXCHANGE_ADDRESS).partition(b"/")
            exchange, key = real_address(unquote(name), unquote_to_bytes(rest))
        if not self._may_write(exchange, key) and (names_exchange or not self._is_own_address(exchange, key)):
            cause = self._write_denial(exchange, key).text
            raise Refused(Reason.REPLY_ADDRESS, f"the reply address is not the sender's own, and {cause}")

    def check_dead_letters(self, queue: str, settings: QueueSettings) -> None:
        exchange, key = settings.dead_letter_exchange, settings.dead_letter_key
        if self._rights is None or exchange is None:
            return
        self.check_queue(Right.READ, queue)
        if key is None:
            self._check_any_key(exchange, "dead-lettering without a key")
            if exchange == TOPIC_EXCHANGE:  # where a key can stand for a queue
                self._check_any_key("", "dead-lettering to amq.topic without a key")
        elif not self._may_write(*real_address(exchange, key)):
            raise self._write_denial(*real_address(exchange, key))

    def check_alternate(self, exchange: str, settings: ExchangeSettings) -> None:
        if self._rights is None or settings.alternate is None:
            return
        if EVERY_KEY not in self._rights.patterns(Right.READ, exchange, settings.type is ExchangeType.TOPIC):
            raise self._denial(Right.READ, "exchange", exchange, "its alternate exchange could get any key")
        self._check_any_key(settings.alternate, "an alternate exchange")

    def pattern_denial(self, right: Right, exchange: str, patterns: Sequence[bytes]) -> Refused:
        grant = "publish" if right is Right.WRITE else "subscribe"
        shown = ", ".join(repr(_text(pattern)) for pattern in patterns[:3])
        return self._denial(right, "exchange", exchange, f"the key {shown} is not within its `{grant}` patterns")

    def _check_any_key(self, exchange: str, purpose: str) -> None:
        if self._rights is None:
            return
        if not exchange and not self._rights.allows_every_name(Right.WRITE):
            raise self._denial(Right.WRITE, "queue", "*", f"{purpose} could reach any queue")
        if exchange and EVERY_KEY not in self.granted(Right.WRITE, exchange):
            raise self._denial(Right.WRITE, "exchange", exchange, f"{purpose} could pass its `publish` patterns by")

    def _may_write(self, exchange: str, key: bytes) -> bool:
        if self._rights is None:
            return True
        if not exchange and key.startswith(_PRIVATE_KEYS) and self._is_anothers(key.decode(errors="replace")):
            return False
        return self._rights.allows_key(Right.WRITE, exchange, self._is_topic(exchange), key)

    def _is_fed(self, exchange: str) -> bool:
        """Whether messages that were published elsewhere can get there."""
        last = self._vhost.exchanges.get(exchange)
        if last is None:
            return False
        has_alternate = (each.settings.alternate == exchange for each in self._vhost.exchanges.values())
        return bool(self._vhost.edges_to(last)) or any(has_alternate)

    def _is_invited(self, exchange: str, key: bytes) -> bool:
        return self._user_state.is_invited(self._vhost.name, (exchange, key))

    def _is_own_address(self, exchange: str, key: bytes) -> bool:
        assert self._rights is not None
        if exchange:
            is_inbox = key.startswith(_INBOXES) and (
                self.is_link or self._rights.allows_key(Right.READ, exchange, True, key)
            )
            return is_inbox or self._rights.is_personal(key)
        name = key.decode(errors="surrogateescape")
        queue = self._vhost.queues.get(name)
        if queue is not None:
            return isinstance(queue.owner, Authorizer) and queue.owner.user == self.user
        if name in self._vhost.streams:
            return False
        # A link's requests name the queues of another site.
        return name in self.reply_queues or (self.is_link and name not in self._vhost.router.reply_live_subscriptions)

    def _is_anothers(self, name: str) -> bool:
        if not name.startswith(_PRIVATE):
            return False
        queue = self._vhost.queues.get(name)
        if queue is not None and queue.is_from_file:
            return False
        if name in self._vhost.federation.downstreams:  # what it holds is screened only on its way out to its own link
            return not (self.is_link and name.startswith(f"{SITE_BUFFERS}{self.client}."))
        # A site that comes in over AMQP keeps its buffers under the same names, and by the ordinary rights.
        return not (name.startswith(SITE_BUFFERS) and self.may_be_site(name.split(".")[1]))

    def _allows(self, right: Right | None, name: str) -> bool:
        rights = self._rights
        return rights is None or any(rights.allows(each, name) for each in (Right if right is None else (right,)))

    def _is_topic(self, exchange: str) -> bool:
        """One that does not exist may yet be."""
        found = self._vhost.exchanges.get(exchange)
        return found is None or found.settings.type is ExchangeType.TOPIC

    def _write_denial(self, exchange: str, key: bytes) -> Refused:
        if not exchange:
            return self._denial(Right.WRITE, "queue", _text(key))
        if self._rights is not None and self._rights.patterns(Right.WRITE, exchange, self._is_topic(exchange)):
            return self.pattern_denial(Right.WRITE, exchange, [key])
        return self._denial(Right.WRITE, "exchange", exchange)

    def _denial(self, right: Right | None, kind: str, name: str, why: str = "") -> Refused:
        access = "access" if right is None else f"{right.value} access"
        text = f"{access} to {kind} {name!r} in vhost {self._vhost.name!r} refused for user {self.user!r}"
        return Refused(Reason.DENIED, f"{text}: {why}" if why else text)


def _text(key: bytes) -> str:
    return key[:_SHOWN_BYTES].replace(b"\0", b"").decode(errors="replace")
