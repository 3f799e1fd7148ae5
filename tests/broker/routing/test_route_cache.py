"""A cached route goes when a change affects it, since a stale one loses messages, and at no other time."""

import random
import tracemalloc

import pytest

from broker.model.federation import TOPIC, InterestPath
from broker.model.properties import Properties, encode_neutral
from broker.model.reply_addresses import QUEUE_AS_TOPIC
from broker.model.settings import (
    Binding,
    DedupSettings,
    ExchangeSettings,
    ExchangeType,
    Federating,
    Overflow,
    QueueSettings,
)
from broker.model.stream_settings import StreamSettings
from tests.broker.model.test_header_match import naive
from tests.broker.model.test_topics import matches, words
from tests.broker.rig import Rig, message

EXCHANGES, PLACES = ["w", "x", "y", "z"], ["a", "b", "a.b", "b.b"]
KEYS = ["", "a", "b", "a.b", "b.b", "a.b.a"]
PATTERNS = [*KEYS, "*", "#", "a.*", "*.b", "a.#", "#.a", "#.b.#"]
FAR = (InterestPath(("far",)),)


@pytest.fixture
def rig():
    return Rig(None)


class World:
    """Changes a vhost at random, and keeps the little that a naive router needs beside its declared bindings."""

    def __init__(self, rig, seed):
        self.chance = random.Random(seed)
        self.session, self.vhost = rig.session, rig.broker._vhosts["/"]
        self.live = {}  # each with its exchange and pattern
        self.interest = {}  # by exchange, the patterns that another site wants

    def change(self):
        changes = [self.bind] * 8 + [self.unbind, self.listen, self.stop_listening, self.set_place] * 3
        self.chance.choice([*changes, *[self.set_exchange, self.want] * 2, self.delete])(self.chance.choice)

    def set_exchange(self, pick):
        kind = pick([*ExchangeType, ExchangeType.TOPIC, ExchangeType.TOPIC])
        alternate, dedup = pick([None, None, "", *EXCHANGES]), pick([None] * 9 + [DedupSettings()])
        self.vhost.set_exchange(pick(EXCHANGES), ExchangeSettings(kind, alternate=alternate, dedup=dedup))

    def set_place(self, pick):
        name, limit, dedup = pick(PLACES), pick([None, 1000]), pick([None, None, DedupSettings()])
        if name in self.vhost.streams or (name not in self.vhost.queues and pick([True, False])):
            self.vhost.set_stream(name, StreamSettings(max_length=limit, discard_new=True, dedup=dedup))
        else:
            self.vhost.set_queue(name, QueueSettings(max_length=limit, overflow=Overflow.REJECT, dedup=dedup))

    def delete(self, pick):
        name, vhost = pick(EXCHANGES + PLACES), self.vhost
        if name in vhost.exchanges:
            vhost.delete_exchange(vhost.exchanges[name])
        elif name in vhost.queues or name in vhost.streams:
            self.session.delete_queue(name)

    def bind(self, pick):
        source, to, vhost = pick(EXCHANGES), pick(EXCHANGES + PLACES), self.vhost
        if source in vhost.exchanges and to in {*vhost.exchanges, *vhost.queues, *vhost.streams}:
            way = pick([{}] * 6 + [{"every": True}, {"by_topic": True}])
            vhost.bind(Binding(source, to, pick(PATTERNS).encode(), to in EXCHANGES, {"h": pick([1, 2])}, **way))

    def unbind(self, pick):
        if edges := [edge for exchange in self.vhost.exchanges.values() for edge in exchange.bindings.values()]:
            self.vhost.unbind(pick(edges))

    def listen(self, pick):
        name, pattern = pick(EXCHANGES), pick(PATTERNS).encode()
        if name in self.vhost.exchanges:
            live = self.session.subscribe_live(name, pattern, bool, pick([b"", b"group"]))
            self.live[live] = self.vhost.exchanges[name], pattern
        else:
            self.live[self.session.open_reply(bool)] = None, b""

    def stop_listening(self, pick):
        if self.live:
            del self.live[live := pick(list(self.live))]
            live.close()

    def want(self, pick):
        name, pattern = pick(EXCHANGES[:2]), pick(PATTERNS).encode()
        downstream = self.vhost.federation.open_downstream(f"to {name}", name, Federating())
        wanted = self.interest.setdefault(name, set())
        wanted ^= {pick([pattern, *sorted(wanted)])}
        every = {TOPIC + each.encode(): FAR if each.encode() in wanted else () for each in PATTERNS}
        downstream.federated.set_interest(downstream, every)

    def expected(self, start, key, headers):
        """The queues, streams, live subscriptions and other sites that get it."""
        vhost, found, passed = self.vhost, set(), [start]
        for exchange in passed:
            edges = [(edge.binding, edge.target) for edge in exchange.bindings.values()]
            edges += [(Binding("", "", key), live) for live, (on, key) in self.live.items() if on is exchange]
            targets = [target for binding, target in edges if takes(exchange, binding, key, headers)]
            if not exchange.name:
                named = {**vhost.queues, **vhost.streams, **{live.name: live for live in self.live if live.name}}
                targets = [named[key.decode()]] if key.decode() in named else []
            if any(matches(words(pattern), words(key)) for pattern in self.interest.get(exchange.name, ())):
                found.add(f"to {exchange.name}")
            elif not targets and exchange.settings.alternate in vhost.exchanges:
                targets = [vhost.exchanges[exchange.settings.alternate]]
            found |= {target for target in targets if target not in vhost.exchanges.values()}
            passed += {target for target in targets if target in vhost.exchanges.values()} - set(passed)
        return found


def takes(exchange, binding, key, headers):
    kind = ExchangeType.TOPIC if binding.by_topic else exchange.settings.type
    if binding.every or kind is ExchangeType.FANOUT:
        return True
    if kind is ExchangeType.HEADERS:
        return naive(binding.arguments, headers)
    return matches(words(binding.key), words(key)) if kind is ExchangeType.TOPIC else binding.key == key


@pytest.mark.parametrize(("seed", "cache_bytes"), [(0, 1 << 20), (1, 1 << 20), (2, 1 << 20), (3, 20_000)])
async def test_cached_routes_agree_with_a_naive_router_under_any_changes(rig, seed, cache_bytes):
    async with rig:
        world, keys, hits, reached = World(rig, seed), list(KEYS), 0, 0
        vhost = world.vhost
        vhost.router.cache.most_bytes = cache_bytes
        for _ in range(500):
            world.change()
            keys = [
                *KEYS,
                *list(dict.fromkeys(keys[len(KEYS) :] + [live.name for live in world.live if live.name]))[-2:],
            ]
            for exchange in [vhost.exchanges[name] for name in ["", *EXCHANGES] if name in vhost.exchanges]:
                for key in world.chance.sample(keys, 4):
                    headers = {"h": world.chance.choice([1, 2])}
                    sent = message(0, key, properties=encode_neutral(Properties(headers=headers)))
                    hits += sent.key in exchange.routes
                    route = vhost.router.route_of(exchange, sent)
                    found = {*route.queues, *route.live_subscriptions, *(one for each in route.groups for one in each)}
                    found |= {far.name for each in route.federated_exchanges for far in each.wanting(sent)}
                    assert found == world.expected(exchange, sent.key, headers), (exchange.name, key)
                    assert route.takes_anything == all(not (each.may_refuse or each.dedup) for each in route.queues)
                    reached += len(found)
        assert hits > 1000
        assert reached > 3000


async def test_a_change_costs_only_the_routes_that_it_affects(rig):
    async with rig:
        session, vhost = rig.session, rig.broker._vhosts["/"]
        session.declare_exchange("front", ExchangeSettings(ExchangeType.FANOUT))
        session.declare_exchange("other", ExchangeSettings(ExchangeType.DIRECT, alternate="amq.topic"))
        session.bind(Binding("front", "amq.topic", to_exchange=True))
        rig.declare("q")
        session.bind(Binding("amq.topic", "q", b"plant.#"))
        addresses = [(name, f"plant.{n}.temp") for name in ("front", "other", "amq.topic") for n in range(50)]

        def routes():
            return {
                (name, key): vhost.router.route_of(vhost.exchanges[name], message(0, key))
                for name, key in [*addresses, ("", "q")]
            }

        def lost_by(change, *arguments):
            before = routes()
            change(*arguments)
            return {key for (name, key), route in routes().items() if route is not before[name, key]}

        def listen(pattern):
            session.subscribe_live("amq.topic", pattern, bool).close()

        for pattern in (b"plant.7", b"plant.*.alarm", b"*.*", b"temp.#", b"#.alarm", b"*.*.*.*.#", b"inbox.x.*"):
            assert not lost_by(listen, pattern), pattern
        for pattern in (b"plant.7.temp", b"*.7.*", b"#.7.#"):
            assert lost_by(listen, pattern) == {"plant.7.temp"}
        assert not lost_by(lambda: session.open_reply(bool).close())
        assert not lost_by(rig.declare, "new", True)
        assert not lost_by(session.bind, Binding("amq.topic", "new", b"office.#"))
        assert not lost_by(session.delete_queue, "new")
        assert not lost_by(session.streams.declare, "s", StreamSettings())
        assert not lost_by(session.declare_exchange, "new", ExchangeSettings(ExchangeType.TOPIC, alternate="front"))
        assert not lost_by(session.delete_exchange, "new")


async def test_what_another_site_wants_changes_only_for_the_keys_that_match(rig):
    async with rig:
        downstream = rig.broker._vhosts["/"].federation.open_downstream("buffer", "amq.topic", Federating())
        federated = downstream.federated
        before = federated.wanting(message(0, "a.1"))
        assert federated.wanting(message(0, "b.1")) == []
        federated.set_interest(downstream, {TOPIC + b"b.*": FAR})
        assert federated.wanting(message(0, "b.1")) == [downstream]
        assert federated.wanting(message(0, "a.1")) is before


async def test_the_cache_and_its_indexes_stay_within_their_room(rig):
    async with rig:
        session, vhost = rig.session, rig.broker._vhosts["/"]
        session.bind(Binding("amq.fanout", "amq.topic", to_exchange=True))
        vhost.router.cache.most_bytes = 200_000
        tracemalloc.start()
        try:
            for number in range(3000):
                vhost.router.route_of(vhost.exchanges["amq.fanout"], message(0, f"a.{number}.{number // 2}.b"))
                if not number % 10:
                    session.subscribe_live("amq.topic", b"*.%d.#" % number, bool).close()
            assert 50_000 < tracemalloc.get_traced_memory()[1] < 250_000
        finally:
            tracemalloc.stop()


async def test_asking_for_the_route_of_a_reply_does_not_keep_it_from_its_queue(rig):
    async with rig:
        rig.session.streams.declare("s", StreamSettings())
        rig.declare("answers")
        reply = message(0, QUEUE_AS_TOPIC.decode() + b"answers".hex(), exchange="amq.topic")
        assert rig.session.streams.receivers(reply) == []
        rig.session.publish(reply)
        assert rig.depth("answers") == 1
