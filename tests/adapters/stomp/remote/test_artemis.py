"""A default Artemis takes a new name for a topic, and drops what is sent to a topic without subscribers."""

import json

import pytest

from adapters.stomp.codec import Frame
from tests.adapters.link.rig import new_name
from tests.adapters.stomp.remote.kit import ArtemisKit
from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp
from tests.support.amqp import numbered
from tests.support.wait import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.xdist_group("artemis")]

QUEUE, TOPIC = "ANYCAST", "MULTICAST"


@pytest.fixture
def kit(make_kit):
    return make_kit(ArtemisKit)


def routes(kit, site=None, user="guest", **shovels):
    lines = "".join(f"  {name}: {{{ends}, retry: {{max: 200ms}}}}\n" for name, ends in shovels.items())
    url = f"stomp://{user}:{user}@127.0.0.1:{kit.port}"
    return f"site: {site or new_name()}\nremotes: {{far: '{url}'}}\nshovels:\n{lines}"


def there(destination, type=None):
    return f"{{remote: far, destination: '{destination}'" + (f", destination_type: {type}}}" if type else "}")


def push(destination, type=None, queue="out"):
    return f"from: {{queue: {queue}}}, to: {there(destination, type)}"


def pull(destination, type=None, queue="in"):
    return f"from: {there(destination, type)}, to: {{queue: {queue}}}"


def send(kit, destination, bodies, type=None):
    headers = {"destination": destination, "persistent": "true"} | ({"destination-type": type} if type else {})
    kit.speaker.call([Frame("SEND", headers, body) for body in bodies])


def listen(kit, destination, type):
    """Returns what waits for so many bodies."""
    id, got = new_name(), []
    kit.speaker.call([Frame("SUBSCRIBE", {"destination": destination, "id": id, "subscription-type": type})])

    def bodies(count):
        wait_until(lambda: got.extend(kit.speaker.take(id)) or len(got) >= count, show=lambda: len(got))
        return [frame.body for frame in got]

    return bodies


def arrived(site, queue, count):
    return amqp.bodies_of(amqp.take(site, queue, count))


def test_a_queue_that_does_not_exist_yet_keeps_what_a_link_sends(kit, make_site):
    ends = {"prefixed": f"/queue/{new_name()}", "bare": new_name()}
    site = make_site(routes(kit, **{link: push(name, queue=link) for link, name in ends.items()}))
    for link, name in ends.items():
        amqp.publish(site, link, numbered(500))
        link_of(site, link, moved=500)
        assert listen(kit, name, QUEUE)(500) == numbered(500)
    link_of(site, "prefixed", state="running", error=None)
    site.restart()
    link_of(site, "bare", state="running", error=saying("set `destination_type`"))


def test_a_link_that_comes_first_makes_its_queue_even_while_paused(kit, make_site):
    ends = {"prefixed": f"/queue/{new_name()}", "bare": new_name()}
    links = {link: pull(name, queue=link) for link, name in ends.items()}
    paused = {link: f"{text}, paused: true" for link, text in links.items()}
    site = make_site(routes(kit, name := new_name(), **paused))
    for destination in ends.values():
        wait_until(lambda destination=destination: destination in queues(kit), show=site.links)
        send(kit, destination, numbered(10))
    site.stop()
    for destination in ends.values():
        send(kit, destination, numbered(10, 10), QUEUE)
    site.rewrite(routes(kit, name, **links))
    site.start()
    for link in ends:
        assert arrived(site, link, 20) == numbered(20)


def queues(kit):
    id = new_name()
    replies = listen(kit, id, TOPIC)
    asking = {"destination": "activemq.management", "_AMQ_ResourceName": "broker", "_AMQ_Attribute": "queueNames"}
    kit.speaker.call([Frame("SEND", asking | {"reply-to": id})])
    return json.loads(replies(1)[0])[0]


def test_a_topic_collects_while_the_site_is_down(kit, make_site):
    ends = {"prefixed": f"/topic/{new_name()}", "typed": new_name(), "bare": new_name()}
    send(kit, ends["bare"], [b"before the link"], TOPIC)
    links = {link: pull(name, "topic" if link == "typed" else None, link) for link, name in ends.items()}
    site = make_site(routes(kit, **links))
    for link in ends:
        link_of(site, link, state="running", error=None)
    site.stop()
    for name in ends.values():
        send(kit, name, numbered(500), TOPIC)
        send(kit, name, [b"to a queue of the same name"], QUEUE)
    site.start()
    for link in ends:
        assert arrived(site, link, 500) == numbered(500)
    link_of(site, "bare", error=saying("has become a queue too"))


def test_bare_names_that_exist_need_no_type(kit, make_site):
    source, queue, topic = new_name(), new_name(), new_name()
    send(kit, source, numbered(5), QUEUE)
    from_queue, from_topic = listen(kit, queue, QUEUE), listen(kit, topic, TOPIC)
    site = make_site(routes(kit, a=pull(source), b=push(queue, queue="b"), c=push(topic, queue="c")))
    amqp.publish(site, "b", numbered(5))
    amqp.publish(site, "c", numbered(5))
    assert arrived(site, "in", 5) == from_queue(5) == from_topic(5) == numbered(5)
    assert [link["error"] for link in site.links().values()] == [None] * 3


@pytest.mark.parametrize("case", ["no subscriber", "template", "no permission"])
def test_where_the_type_cannot_be_told_the_link_waits_for_the_key(kit, make_site, case):
    name, site_name = new_name(), new_name()
    destination, user = "{key}" if case == "template" else name, "plain" if case == "no permission" else "guest"
    send(kit, name, [b"leaves an address without queues"])
    site = make_site(routes(kit, site_name, user, move=push(destination, queue=name)))
    amqp.publish(site, name, numbered(5))
    link_of(site, state="retrying", error=saying("set `destination_type`"), backlog=5)
    site.stop()
    site.rewrite(routes(kit, site_name, user, move=push(destination, "queue", name)))
    site.start()
    link_of(site, state="running", error=None, moved=5)
    assert listen(kit, name, QUEUE)(5) == numbered(5)


def test_a_topics_routing_header_does_not_follow_its_messages_to_a_queue(kit, make_site):
    topic, queue = f"/topic/{new_name()}", new_name()
    bodies = listen(kit, queue, QUEUE)
    site = make_site(routes(kit, first=pull(topic, queue="between"), second=push(queue, queue="between")))
    link_of(site, "first", state="running")
    send(kit, topic, numbered(10), TOPIC)
    assert bodies(10) == numbered(10)


def test_a_link_that_is_pointed_at_another_topic_reads_that_one(kit, make_site):
    name, topic = new_name(), f"/topic/{new_name()}"
    site = make_site(routes(kit, name, move=pull(f"/topic/{new_name()}")))
    link_of(site, state="running")
    site.stop()
    site.rewrite(routes(kit, name, move=pull(topic)))
    site.start()
    link_of(site, state="running")
    send(kit, topic, numbered(3))
    assert arrived(site, "in", 3) == numbered(3)
