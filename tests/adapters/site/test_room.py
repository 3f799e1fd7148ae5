"""All sites that dial in share the hub's memory."""

import os
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from adapters.site import codec, frames
from adapters.site.parts import resume_at
from tests.adapters.site.mistakes import SMALL
from tests.support import amqp, faults
from tests.support.amqp import bodies_of
from tests.support.faults import Faults
from tests.support.site_peer import Ended, SitePeer
from tests.system.pressure.support import consume

MIB = 1 << 20
ROUTES = "site: hub\nlimits: {memory: 128MiB, message_size: 4MiB}\n"


@pytest.fixture(scope="module")
def hub(make_module_site):
    return make_module_site(ROUTES, launcher=faults.LAUNCHER)


@pytest.fixture
def dial():
    with ExitStack() as peers:

        def dial(hub, name=None):
            peer = peers.enter_context(SitePeer.dial(hub, name))
            peer.hello(links=["link", "marker", *map(str, range(40))])
            return peer

        yield dial


def catch_up(peer):
    """Returns once the hub has handled all that the peer has sent."""
    peer.offer("unused", link="marker")


def finish(peer, channel, body, start):
    peer.parts(channel, body, start)
    peer.batch(channel, {1: replace(SMALL, body=b"")}, has_parts=True)


def test_more_large_messages_than_fit_cross_at_once_and_go_on_after_a_cut(hub, dial):
    bodies, peers = [os.urandom(3 * MIB) for _ in range(5)], [dial(hub) for _ in range(5)]
    for peer, body in zip(peers, bodies, strict=True):
        peer.parts(peer.offer("large"), body, 0, 2 * MIB)
        catch_up(peer)
    peers = [dial(hub, peer.name) for peer in peers]
    for peer, body in zip(peers, bodies, strict=True):
        channel = peer.offer("large")
        assert resume_at(body, peer.position.partial) == 2 * MIB
        finish(peer, channel, body, 2 * MIB)
    assert [peer.expect(frames.Answer).counted for peer in peers] == [1] * 5
    assert {*map(hash, consume(hub, "large", 5))} == {*map(hash, bodies)}


def test_without_a_disk_the_link_that_finds_no_room_is_told_and_gets_it_later(make_site, dial):
    hub, body = make_site(ROUTES + "store: memory"), bytes(4 * MIB)
    first, second = dial(hub), dial(hub)
    first.parts(channel := first.offer("large"), body, 0, MIB)
    catch_up(first)
    second.parts(second.offer("large"), body, 0, 1000)
    with pytest.raises(Ended, match="other large messages take all the memory"):
        second.expect(())
    finish(first, channel, body, MIB)
    first.expect(frames.Answer)
    finish(second, second.offer("large"), body, 0)
    assert second.expect(frames.Answer).counted == 1


def test_the_more_sites_there_are_the_smaller_their_pieces(hub):
    with ExitStack() as peers:
        sizes = [peers.enter_context(SitePeer.dial(hub)).hello().largest_piece for _ in range(8)]
    assert sizes[-1] <= MIB // 8


def test_the_site_with_the_most_unfinished_frames_gives_way(hub, dial):
    most, less = dial(hub), dial(hub)
    for peer, count in ((most, 15), (less, 10)):
        for number in range(100, 100 + count):
            peer.packet((number, codec.OPENS | codec.MORE, bytes(MIB)))
        catch_up(peer)
    with pytest.raises(Ended, match="too many frames of other sites are unfinished"):
        most.expect(())


def test_a_stream_that_finds_no_room_is_ended_and_its_link_goes_on(hub, dial):
    peer, batch = dial(hub), codec.encode(frames.Batch(0, [1], [SMALL], True))
    channels = [peer.offer("streamed", link=str(number)) for number in range(33)]
    for channel in channels:
        peer.tell(channel, codec.StreamCompressor().compress(batch), codec.STREAMED)
    assert (peer.expect(frames.Unstream).is_done, peer.channel) == (False, channels[-1])
    peer.tell(channels[-1], frames.Unstream(True))
    peer.tell(channels[-1], batch)
    assert len(amqp.take(hub, "streamed", 34)) == 34


def test_a_sender_ends_its_stream_when_it_is_asked_to(hub, dial):
    peer = dial(hub)
    channel = peer.request("pulled")
    amqp.publish(hub, "pulled", [b"first"])
    peer.expect(frames.Batch)
    assert peer._assemblers[channel].stream is not None
    peer.tell(channel, frames.Unstream())
    assert peer.expect(frames.Unstream).is_done
    peer._assemblers[channel].stream = None
    amqp.publish(hub, "pulled", [b"second" * 100])
    assert bodies_of(peer.expect(frames.Batch).messages) == [b"second" * 100]
    assert peer._assemblers[channel].stream is None


def test_a_site_is_still_heard_when_its_messages_have_met_a_full_disk(hub, dial):
    peer, body = dial(hub), os.urandom(MIB // 2)
    channel = peer.offer("full")
    with Faults(hub).commits_held(body):
        for serial in range(1, 13):
            peer.batch(channel, {serial: replace(SMALL, body=body)})
        Faults(hub).wait_for_held_commit()
        Faults(hub).set_full(True)
    try:
        peer.tell(0, frames.Hello(frames.VERSION, peer.card, None, "", "/", "hub", [], 1, 1))
        with pytest.raises(Ended, match="a frame is broken"):
            peer.expect(())
    finally:
        Faults(hub).set_full(False)
