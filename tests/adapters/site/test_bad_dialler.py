"""A site that has dialled in sends what it may not. It is told why, nothing is lost, and the site goes on."""

import itertools
from contextlib import suppress

import pytest
from msgspec.structs import replace
from websockets.exceptions import ConnectionClosed

from adapters.link.contract import EndLocation, Nack, NackReason, Stamp
from adapters.site import codec, frames
from adapters.site.connection import MAX_LINKS
from broker.model.message import Message
from broker.model.settings import QueueSettings
from tests.adapters.site.mistakes import OF_A_RECEIVER, OF_A_SENDER, OF_ANY_SITE, POSITIONS, SMALL, telling
from tests.support import amqp
from tests.support.amqp import bodies_of
from tests.support.site_peer import Ended, SitePeer

MESSAGE_SIZE = 64 << 20
STAMP = Stamp("far/link", EndLocation("far"), "store")


@pytest.fixture(scope="module")
def site(make_module_site):
    return make_module_site("site: hub\nlimits: {message_size: 64MiB}")


@pytest.fixture
def peer(site):
    with SitePeer.dial(site) as peer:
        peer.hello()
        yield peer


def offer(link="link", queue="unused"):
    return frames.Offer(link, queue, None, False, "store")


def request(queue, link="link", **more):
    return frames.Request(link, queue, None, [], QueueSettings(), **more)


def is_told(peer, cause, mistake):
    with suppress(ConnectionClosed):
        mistake()
    with pytest.raises(Ended, match=cause):
        peer.expect(())


def _too_many_channels(peer, channel):
    for first in range(10, 10 + 2 * MAX_LINKS, frames.MOST_PIECES):
        peer.packet(*[(number, codec.OPENS | codec.MORE, b"") for number in range(first, first + frames.MOST_PIECES)])


def _too_many_streams(peer, channel):
    frame = codec.StreamCompressor().compress(codec.encode(frames.Allow(1)))
    peer.packet(*[(number, codec.OPENS | codec.STREAMED, frame) for number in range(10, 139)])


def _too_much_unfinished(peer, channel):
    for number in range(10, 10 + 2 * (64 + 4 + 64) + 1):
        peer.packet((number, codec.OPENS | codec.MORE, bytes(512 << 10)))


def _too_many_bodies(peer, channel):
    for each in [peer.offer("unused", link=f"large-{number}") for number in range(5)]:
        peer.tell(each, frames.Part(MESSAGE_SIZE, 0, b"a"))


def _before_begin(peer, channel):
    channel = peer.open(offer("another"))
    peer.expect(frames.Accepted)
    peer.batch(channel, {1: SMALL})


def _too_long_for_its_stamp(peer, channel):
    peer.tell(channel, frames.Begin(replace(STAMP, headers={"a": "b" * 60_000})))
    peer.batch(channel, dict.fromkeys(range(2, 72), SMALL))


MISTAKES = {
    **OF_ANY_SITE,
    **OF_A_SENDER,
    "a body past the limit": (telling(frames.Part(MESSAGE_SIZE + 1, 0, b"a")), f"larger than {MESSAGE_SIZE} bytes"),
    "too many channels": (_too_many_channels, "too many channels are open"),
    "too many streams": (_too_many_streams, "too many frames or compressed streams are unfinished"),
    "too much unfinished": (_too_much_unfinished, "too many frames or compressed streams are unfinished"),
    "too many bodies": (_too_many_bodies, "too many large messages are under way"),
    "a batch before its stamp": (_before_begin, "came before its link's stamp"),
    "a batch too long for its stamp": (_too_long_for_its_stamp, "is too long for it"),
    "a huge stamp": (telling(frames.Begin(replace(STAMP, headers={"a": "b" * (1 << 20)}))), "larger than 65536 bytes"),
    "a stamp without a store": (telling(frames.Begin(replace(STAMP, store=""))), "a frame is broken"),
    "a stamp without a site": (telling(frames.Begin(replace(STAMP, place=EndLocation("")))), "names no site"),
    "a probe": (telling(frames.Probe(), on=0), "only the site that was dialled may send"),
    "a link on no channel": (telling(offer("another"), on=1), "outside a link's channel"),
    "two links on a channel": (telling(offer("another")), "a link needs a new channel"),
    "a link to nowhere": (lambda peer, _: peer.open(offer("another", None)), "either a queue or an exchange"),
    "a priority of 10": (lambda peer, _: peer.open(replace(offer(), priority=10)), "a frame is broken"),
    "a window too large": (telling(frames.Allow(65_537)), "a frame is broken"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_what_was_pushed_before_a_mistake_stays_and_the_link_goes_on(site, peer, name):
    mistake, cause = MISTAKES[name]
    peer.batch(channel := peer.offer(peer.name), {1: replace(SMALL, body=b"before")})
    peer.expect(frames.Answer)
    is_told(peer, cause, lambda: mistake(peer, channel))
    with SitePeer.dial(site, peer.name) as again:
        again.hello()
        again.batch(again.offer(peer.name), {2: replace(SMALL, body=b"after")})
        assert (again.position.count, again.expect(frames.Answer).counted) == (1, 1)
    assert bodies_of(amqp.take(site, peer.name, 2)) == [b"before", b"after"]


@pytest.mark.parametrize("name", OF_A_RECEIVER | POSITIONS)
def test_what_was_pulled_before_a_mistake_comes_again(site, peer, name):
    channel = peer.request(peer.name)
    amqp.publish(site, peer.name, [b"kept"])
    (serial,) = peer.expect(frames.Batch).serials
    if name in POSITIONS:
        position, cause = POSITIONS[name]
        is_told(peer, cause, lambda: peer.open(request(peer.name, position=position)))
    else:
        answer, cause = OF_A_RECEIVER[name]
        is_told(peer, cause, lambda: peer.tell(channel, answer(serial)))
    with SitePeer.dial(site, peer.name) as again:
        again.hello()
        again.request(peer.name)
        batch = again.expect(frames.Batch)
        assert (batch.serials, bodies_of(batch.messages)) == ([serial], [b"kept"])


def test_a_site_that_pulls_cannot_refuse_a_message(site, peer):
    channel = peer.request(peer.name)
    amqp.publish(site, peer.name, [b"kept"])
    answer = frames.Answer(0, [], [Nack(peer.expect(frames.Batch).serials[0], NackReason.REFUSED, "no")])
    is_told(peer, "a message cannot be sent: no", lambda: peer.tell(channel, answer))
    peer.request(peer.name)
    assert bodies_of(peer.expect(frames.Batch).messages) == [b"kept"]


def test_a_store_is_named_in_ids_as_it_is_written(site, peer):
    peer.batch(peer.offer(peer.name, store="%s%999999999d"), {255: SMALL})
    assert amqp.take(site, peer.name, 1)[0].properties.message_id == "%s%999999999d-ff"


def test_a_site_has_only_so_many_links_and_a_new_one_takes_the_place_of_a_former(site, peer):
    names = [f"{number}" for number in range(MAX_LINKS)]
    for first in range(0, MAX_LINKS, 512):
        numbers = range(first, first + 512)
        peer.packet(*[(10 + number, codec.OPENS, codec.encode(offer(names[number]))) for number in numbers])
        for _ in numbers:
            peer.expect(frames.Accepted)
    is_told(peer, f"may have at most {MAX_LINKS} links", lambda: peer.open(offer("one more")))
    with SitePeer.dial(site, peer.name) as beside:
        beside.hello(remote="the hub again")
        is_told(beside, f"may have at most {MAX_LINKS} links", lambda: beside.open(offer("one more")))
    peer.tell(10, frames.Begin(STAMP))
    peer.batch(10, {1: SMALL})
    assert peer.expect(frames.Answer).counted == 1
    with SitePeer.dial(site, peer.name) as again:
        again.hello(links=[*names, "one more"])
        is_told(again, f"push over at most {MAX_LINKS} links", lambda: again.open(offer("one more")))
        again.tell(0, frames.Standing(0, 0, 0, ["one more"]))
        again.offer("unused", link="one more")
        again.offer("unused", link="0")
        assert again.position.count == 1


def test_the_links_of_a_site_hold_only_so_much(site, peer):
    keys = [b"k" * 1024] * 6000
    first = peer.request("unused", keys=keys, link="first")
    peer.request("unused", keys=keys, link="second")
    with SitePeer.dial(site, peer.name) as beside, pytest.raises(Ended, match="too many keys, headers and receipts"):
        beside.hello(remote="the hub again", links=["first", "second", "third"])
        beside.request("unused", keys=keys, link="third")
    peer.tell(first, frames.Detach())
    peer.request("unused", keys=keys, link="third")
    with SitePeer.dial(site, peer.name) as again:
        again.hello()
        again.request("unused", keys=keys, link="first")


def test_a_sender_that_never_settles_is_stopped_and_can_go_on_once_it_does(site, peer):
    """Repeats get receipts too, and take no room."""
    with amqp.channel(site) as channel:
        channel.queue_declare(peer.name, durable=True, arguments={"x-message-deduplication": True})
    repeat, channel, serials = replace(SMALL, id=b"same"), peer.offer(peer.name), itertools.count(1)
    with pytest.raises(Ended, match=f"more than {frames.MAX_RECEIPTS} messages are unsettled"):
        for _ in range(frames.MAX_RECEIPTS // frames.MOST_IN_BATCH + 2):
            peer.batch(channel, dict.fromkeys(itertools.islice(serials, frames.MOST_IN_BATCH), repeat))
            peer.expect(frames.Answer)
    with SitePeer.dial(site, peer.name) as again:
        again.hello()
        channel = again.offer(peer.name)
        assert again.position.count == frames.MOST_LISTED
        again.tell(channel, frames.Settled(0, again.position.count))
        again.batch(channel, {next(serials): SMALL})
        assert again.expect(frames.Answer).counted == 1


def test_a_site_that_asks_for_much_and_confirms_nothing_is_left(site, peer):
    channel = peer.offer(peer.name)
    for first in range(0, 16 * frames.MOST_IN_BATCH, frames.MOST_IN_BATCH):
        serials = [number % 2 << 62 | number for number in range(first, first + frames.MOST_IN_BATCH)]
        peer.batch(channel, dict.fromkeys(serials, SMALL))
        peer.expect(frames.Answer)
    offset = site.log_size()
    # Each answer to an offer now lists those serials, in nine bytes each.
    peer.packet(*[(number, codec.OPENS, codec.encode(offer(queue=peer.name))) for number in range(10, 1034)])
    with pytest.raises(ConnectionClosed):
        while True:
            peer.socket.recv(30)
    assert f"site {peer.name} left: the other site reads nothing" in site.log(offset)


def test_the_number_of_a_closed_channel_may_be_opened_again(site, peer):
    refused = frames.Offer("link", None, "missing", False, "store")
    peer.tell(9, refused, codec.OPENS)
    with pytest.raises(Ended, match="no exchange 'missing'"):
        peer.expect(frames.Accepted)
    peer.tell(9, offer(queue=peer.name), codec.OPENS)
    peer.expect(frames.Accepted)
    peer.tell(9, frames.Begin(STAMP))
    peer.batch(9, {1: SMALL})
    assert peer.expect(frames.Answer).counted == 1


def test_a_message_in_parts_goes_on_after_a_mistake_in_one(site, peer):
    peer.tell(channel := peer.offer(peer.name), frames.Part(6, 0, b"abc"))
    is_told(peer, "out of place", lambda: peer.tell(channel, frames.Part(6, 4, b"ef")))
    with SitePeer.dial(site, peer.name) as again:
        again.hello()
        again.tell(channel := again.offer(peer.name), frames.Part(6, 3, b"def"))
        again.batch(channel, {1: Message("", b"k", b"")}, has_parts=True)
        assert bodies_of(amqp.take(site, peer.name, 1)) == [b"abcdef"]


def test_a_websocket_message_far_larger_than_a_packet_closes_the_connection(site, peer):
    with pytest.raises(ConnectionClosed):
        peer.socket.send(codec.encode_packet(0, [(codec.MORE, bytes(2 * codec.PACKET_BYTES))]))
        peer.expect(())
    with SitePeer.dial(site, peer.name) as again:
        again.hello()
        again.offer(peer.name)


def test_only_so_much_may_wait_for_the_rate_of_a_sites_user(make_site):
    users = "users: {slow: {password: secret, sites: '*', rate: {publish: 1/s}}}"
    with SitePeer.dial(make_site(f"site: hub\nlimits: {{message_size: 4MiB, memory: 128MiB}}\n{users}")) as peer:
        peer.hello("slow", "secret")
        channels = [peer.offer("in", link=link) for link in ("first", "link")]
        batch = codec.compress_alone(codec.encode(frames.Batch(0, [1], [replace(SMALL, body=bytes(4 << 20))])))
        pieces = [(channel, *batch) for channel in channels for _ in range(8)]  # neither alone is too much
        is_told(peer, "too much waits for the user's rate", lambda: peer.packet(*pieces))
        peer.offer("in", link="first")
        assert 0 < peer.position.count < 8
