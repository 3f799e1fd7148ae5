"""Each right, granted and denied. tests/system/access shows that every protocol asks, and how it refuses."""

import pytest

from broker.api import ROUTED, ConsumeOptions
from broker.model.errors import Refused
from broker.model.message import Message
from broker.model.properties import NEUTRAL, Properties, encode_neutral
from broker.model.settings import Binding, ExchangeSettings, ExchangeType, QueueSettings
from tests.broker.access.users import TOPICS, listen, refusal, site
from tests.broker.rig import Collector

PAYROLL_AS_TOPIC = b"$reply." + b"payroll".hex().encode()


def request(key, reply):
    return Message(TOPICS, key, b"", NEUTRAL, encode_neutral(Properties(reply_key=reply)))


def assert_verdict(why, is_granted, user, right=""):
    if is_granted:
        assert not why
    else:
        assert why.startswith(right) and f"refused for user '{user}'" in why


@pytest.mark.parametrize("is_link", [False, True])
@pytest.mark.parametrize(
    ("user", "exchange", "key", "is_granted"),
    [
        ("free", TOPICS, "any.thing", True),
        ("nobody", TOPICS, "any.thing", False),
        ("wide", TOPICS, "any.thing", True),
        ("writer", TOPICS, "any.thing", False),
        ("narrow", TOPICS, "up.a", True),
        ("narrow", TOPICS, "down.a", False),
        ("device", TOPICS, "own.device.a", True),
        ("device", TOPICS, "own.another.a", False),
        ("writer", "events", "any.thing", True),
        ("writer", "closed", "any.thing", False),
        ("reader", "events", "any.thing", False),
        ("narrow", "events", "up.a", True),
        ("narrow", "events", "down.a", False),
        ("narrow", "fan", "down.a", True),
        ("device", "events", "own.device.a", False),
        ("writer", "", "jobs", True),
        ("writer", "", "payroll", False),
        ("reader", "", "jobs", False),
        ("narrow", "", "jobs", False),
    ],
)
async def test_writing(user, exchange, key, is_granted, is_link):
    async with site() as rig:
        queue, message = "jobs" if exchange else key, Message(exchange, key.encode(), b"sent")
        if exchange:
            rig.session.bind(Binding(exchange, queue, b"#"))
        if is_link:
            why = refusal(rig.link(user).publish_inbound, message, None if exchange else key)
        else:
            why = refusal(rig.client(user).publish, message)
        assert_verdict(why, is_granted, user, "write")
        assert rig.depth(queue) == is_granted


@pytest.mark.parametrize("way", ["live", "binding", "buffer"])
@pytest.mark.parametrize(
    ("user", "exchange", "pattern", "is_granted"),
    [
        ("free", TOPICS, b"any.#", True),
        ("nobody", TOPICS, b"any.#", False),
        ("wide", TOPICS, b"any.#", True),
        ("reader", TOPICS, b"any.#", False),
        ("narrow", TOPICS, b"down.*.b", True),
        ("narrow", TOPICS, b"up.#", False),
        ("device", TOPICS, b"own.device.#", True),
        ("device", TOPICS, b"own.another.#", False),
        ("device", TOPICS, b"own.*.#", False),
        ("reader", "events", b"#", True),
        ("reader", "closed", b"#", False),
        ("writer", "events", b"#", False),
        ("narrow", "events", b"down.#", True),
        ("narrow", "events", b"#", False),
        ("narrow", "fan", b"#", True),
        ("device", "events", b"own.device.#", False),
    ],
)
async def test_subscribing(user, exchange, pattern, is_granted, way):
    async with site() as rig:
        session, heard = rig.link(user) if way == "buffer" else rig.client(user), Collector()

        def subscribe():
            if way == "live":
                session.subscribe_live(exchange, pattern, lambda message: not heard.deliver([message]))
                return
            if way == "binding":
                queue = session.declare_queue("", QueueSettings(exclusive=True)).name
                session.bind(Binding(exchange, queue, pattern))
            else:
                queue = f"crossdock.{user}.link"
                session.set_buffer(queue, QueueSettings(), [Binding(exchange, queue, pattern)])
            session.subscribe(queue, heard, ConsumeOptions(auto_ack=True))

        assert_verdict(refusal(subscribe), is_granted, user, "read")
        outcome = rig.session.publish(Message(exchange, pattern.replace(b"#", b"x").replace(b"*", b"x"), b""))
        assert (outcome is ROUTED) == is_granted
        await rig.until(lambda: len(heard.entries) == is_granted)


def queue(name, **settings):
    return "declare_queue", name, QueueSettings(**settings)


def exchange(name, **settings):
    return "declare_exchange", name, ExchangeSettings(ExchangeType.DIRECT, **settings)


def dead_letters(to, key=None):
    return queue("maker.new", dead_letter_exchange=to, dead_letter_key=key)


@pytest.mark.parametrize(
    ("user", "call", "is_granted"),
    [
        ("maker", exchange("maker.new"), True),
        ("maker", exchange("new"), False),
        ("maker", ("delete_exchange", "maker.new"), True),
        ("writer", ("delete_exchange", "events"), False),
        ("maker", ("delete_queue", "maker.new"), True),
        ("reader", ("delete_queue", "new"), False),
        ("reader", queue("jobs"), False),
        ("reader", ("inspect_queue", "jobs"), True),
        ("reader", ("inspect_queue", "payroll"), False),
        ("writer", ("inspect_exchange", "events"), True),
        ("writer", ("inspect_exchange", "closed"), False),
        ("nobody", queue("", exclusive=True), True),
        ("nobody", queue(""), False),
        ("nobody", queue("new", exclusive=True), False),
        ("reader", ("purge_queue", "jobs"), True),
        ("writer", ("purge_queue", "jobs"), False),
        ("reader", ("subscribe", "jobs", Collector(), ConsumeOptions()), True),
        ("reader", ("subscribe", "payroll", Collector(), ConsumeOptions()), False),
        ("writer", ("subscribe", "jobs", Collector(), ConsumeOptions()), False),
        ("nobody", ("subscribe", "missing", Collector(), ConsumeOptions()), False),
        ("maker", ("bind", Binding("maker.x", "maker.q", b"k")), True),
        ("maker", ("bind", Binding("events", "maker.q", b"k")), False),
        ("maker", ("bind", Binding("maker.x", "payroll", b"k")), False),
        ("maker", ("unbind", Binding("maker.x", "payroll", b"k")), False),
        ("maker", ("bind", Binding("maker.x", "maker.y", b"k", True)), True),
        ("maker", ("bind", Binding("events", "maker.x", b"k", True)), False),
        ("maker", ("bind", Binding("maker.x", "events", b"up.a", True)), False),
        ("narrow", ("bind", Binding("events", "fan", b"#", True)), False),
        ("maker", dead_letters("maker.x"), True),
        ("maker", dead_letters("closed"), False),
        ("maker", dead_letters("events", b"up.dead"), True),
        ("maker", dead_letters("events", b"down.dead"), False),
        ("maker", dead_letters("events"), False),
        ("maker", dead_letters("", b"maker.q"), True),
        ("maker", dead_letters("", b"payroll"), False),
        ("maker", dead_letters(""), False),
        ("maker", exchange("maker.new", alternate="maker.x"), True),
        ("maker", exchange("maker.new", alternate="events"), False),
        ("maker", exchange("maker.new", alternate=""), False),
    ],
)
async def test_declaring_deleting_and_consuming(user, call, is_granted):
    async with site() as rig:
        rig.declare("maker.q")
        for name in ("maker.x", "maker.y"):
            rig.session.declare_exchange(name, ExchangeSettings(ExchangeType.DIRECT))
        assert_verdict(refusal(getattr(rig.client(user), call[0]), *call[1:]), is_granted, user)


async def test_further_keys_and_a_topic_that_stands_for_a_queue_are_judged_as_where_they_lead():
    async with site() as rig:
        narrow, writer = rig.client("narrow"), rig.client("writer")
        assert not refusal(narrow.publish, Message("events", b"up.a", b"", more_keys=(b"up.b",)))
        assert "down.a" in refusal(narrow.publish, Message("events", b"up.a", b"", more_keys=(b"down.a",)))
        assert "queue 'payroll'" in refusal(writer.publish, Message("", b"jobs", b"", more_keys=(b"payroll",)))
        assert "queue 'payroll'" in refusal(narrow.publish, Message(TOPICS, PAYROLL_AS_TOPIC, b""))
        assert rig.depth("jobs") == rig.depth("payroll") == 0


@pytest.mark.parametrize("address", [b"news.today", b"replies.another.a", PAYROLL_AS_TOPIC])
async def test_a_requester_cannot_aim_the_answer_where_it_may_not_write(address):
    async with site() as rig:
        assert "reply address" in refusal(rig.client("asker").publish, request(b"rpc.a", address))
        assert "reply address" in refusal(rig.link("asker").publish_inbound, request(b"rpc.a", address), None)


async def test_a_responder_may_answer_what_it_was_given_for_half_an_hour_and_no_more():
    async with site() as rig:
        responder, answer = rig.client("responder"), Message(TOPICS, b"replies.asker.1", b"")
        listen(responder, b"rpc.a")
        assert refusal(responder.publish, answer)
        rig.client("asker").publish(request(b"rpc.a", answer.key))
        assert not refusal(rig.client("responder").publish, answer)
        assert refusal(responder.publish, Message(TOPICS, answer.key + b"x", b""))
        assert refusal(responder.publish, Message(TOPICS, answer.key, b"kept", retain=True))
        await rig.skip(1801)
        assert refusal(responder.publish, answer)


@pytest.mark.parametrize(
    ("client", "own"), [("a", b"a"), ("#", None), ("*", b"*"), ("a.b", b"a/b"), ("a/b", None), ("", None)]
)
async def test_a_client_id_stands_for_itself(client, own):
    async with site() as rig:
        device = rig.client("fleet", client)
        for level in (b"a", b"*", b"a/b", b"z"):
            assert (not refusal(device.publish, Message(TOPICS, b"fleet.%b.x" % level, b""))) == (level == own), level


@pytest.mark.parametrize("user", ["wide", "free"])
@pytest.mark.parametrize("name", ["amq.mqtt.device/a", "crossdock.device.link", "stomp-subscription-x"])
async def test_the_queues_of_subscriptions_and_links_are_private(user, name):
    async with site() as rig:
        rig.session.set_buffer(name, QueueSettings(), [])
        other = rig.client(user)
        for act, *arguments in (
            (other.subscribe, name, Collector(), ConsumeOptions()),
            (other.purge_queue, name),
            (other.delete_queue, name),
            (other.declare_queue, name, QueueSettings()),
            (other.bind, Binding("fan", name)),
        ):
            assert "belongs to a subscription or a link" in refusal(act, *arguments)
        with pytest.raises(Refused, match="belongs to a subscription or a link"):
            await other.get(name, ConsumeOptions())
