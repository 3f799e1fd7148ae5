"""Which queues a published message reaches."""

import pytest

from broker.model.properties import Properties, encode_neutral
from broker.model.settings import Binding, ExchangeSettings, ExchangeType
from broker.routing.publish import PublishResult
from tests.broker.rig import Rig, message


@pytest.fixture
def rig():
    return Rig(None)


def exchange(rig, name, kind="direct", **settings):
    rig.session.declare_exchange(name, ExchangeSettings(ExchangeType(kind), **settings))


def bind(rig, source, queue, key="", **fields):
    rig.declare(queue)
    rig.session.bind(binding := Binding(source, queue, key.encode(), **fields))
    return binding


def reached(rig, source, key, **fields):
    """The queues that got one more message. None may get two."""
    queues = rig.broker._vhosts["/"].queues
    before = {name: queue.published for name, queue in queues.items()}
    result = rig.session.publish(message(0, key, exchange=source, **fields))
    names = sorted(name for name, queue in queues.items() for _ in range(queue.published - before[name]))
    assert result is (PublishResult.ROUTED if names else PublishResult.UNROUTABLE)
    return names


@pytest.mark.parametrize(
    ("kind", "expected"), [("direct", ["a.b"]), ("topic", ["#", "a.*", "a.b"]), ("fanout", ["#", "a.*", "a.b", "c"])]
)
async def test_each_type_matches_in_its_way(rig, kind, expected):
    async with rig:
        exchange(rig, "x", kind)
        for key in ("a.b", "a.*", "#", "c"):
            bind(rig, "x", key, key)
        assert reached(rig, "x", "a.b") == expected


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"a": 1, "b": "2", "x-c": 3}, ["all", "all-with-x", "any", "any-with-x"]),
        ({"a": 1, "b": "2"}, ["all", "any", "any-with-x"]),
        ({"a": 1, "b": 2}, ["any", "any-with-x"]),
        ({"x-c": 3}, ["any-with-x"]),
        ({"a": True}, []),
    ],
)
async def test_a_headers_exchange_compares_values_with_their_types(rig, headers, expected):
    async with rig:
        for mode in ("all", "any", "all-with-x", "any-with-x"):
            bind(rig, "amq.headers", mode, arguments={"x-match": mode, "a": 1, "b": "2", "x-c": 3})
        assert reached(rig, "amq.headers", "k") == []  # a route for the key alone must not be kept
        assert reached(rig, "amq.headers", "k", properties=encode_neutral(Properties(headers=headers))) == expected


async def test_a_queue_gets_one_copy_by_any_number_of_keys_bindings_and_circles(rig):
    async with rig:
        for name in "xy":
            exchange(rig, name, "topic")
            bind(rig, name, "q", "*")
        bind(rig, "y", "other", "cc")
        for source, destination in ("xy", "yx"):
            rig.session.bind(Binding(source, destination, b"#", to_exchange=True))
        assert reached(rig, "x", "k") == ["q"]
        assert reached(rig, "x", "k", more_keys=(b"cc",)) == ["other", "q"]
        assert reached(rig, "x", "k") == ["q"]


async def test_the_alternate_gets_only_what_no_binding_takes_and_a_cached_route_follows_each_change(rig):
    async with rig:
        exchange(rig, "x", alternate="spare")
        assert reached(rig, "x", "k") == []
        exchange(rig, "spare", "fanout", alternate="x")
        assert reached(rig, "x", "k") == []
        bind(rig, "spare", "rest")
        assert reached(rig, "x", "k") == ["rest"]
        binding = bind(rig, "x", "q", "k")
        assert reached(rig, "x", "k") == ["q"]
        rig.session.unbind(binding)
        assert reached(rig, "x", "k") == ["rest"]
        rig.session.delete_queue("rest")
        assert reached(rig, "x", "k") == []


async def test_auto_delete_exchanges_go_with_their_last_binding_one_after_another(rig):
    async with rig:
        for name in ("outer", "inner", "never bound"):
            exchange(rig, name, auto_delete=True)
        rig.session.bind(Binding("outer", "inner", to_exchange=True))
        for queue in "ab":
            bind(rig, "inner", queue)
        rig.session.delete_queue("a")
        assert reached(rig, "outer", "") == ["b"]
        rig.session.delete_queue("b")
        await rig.restart()
        assert {"outer", "inner", "never bound"} & rig.broker._vhosts["/"].exchanges.keys() == {"never bound"}


async def test_a_binding_outlasts_a_crash_only_between_durable_ends(rig):
    async with rig:
        exchange(rig, "x")
        exchange(rig, "transient", durable=False)
        for source in ("x", "transient"):
            bind(rig, source, "q", "k")
        rig.declare("gone", durable=False)
        rig.session.bind(Binding("x", "gone", b"k"))
        await rig.stored()
        await rig.restart(hard=True)
        exchange(rig, "transient", durable=False)
        rig.declare("gone", durable=False)
        assert (reached(rig, "x", "k"), reached(rig, "transient", "k")) == (["q"], [])
