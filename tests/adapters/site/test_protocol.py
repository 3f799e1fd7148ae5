"""The site protocol, spoken by hand: the greeting, its form on the wire, and what a site keeps for its peer."""

import pytest
import zstandard
from msgspec import msgpack
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from adapters.site import codec, frames
from adapters.site.codec import checksum
from broker.model.message import Message
from tests.gateway.links.pairs import QUICK_RETRY, link_of, remote, saying
from tests.support import amqp
from tests.support.amqp import bodies_of
from tests.support.site_peer import Ended, SitePeer, listening


def numbered(*serials):
    return {serial: Message("", b"k", b"%d" % serial) for serial in serials}


def test_version_4_is_spoken_as_it_is_documented(site):
    hello = [1, 4, ["plain", "store", "run", 0, 1024], None, "", "/", "hub", ["link"], 60_000, 60_000]
    with SitePeer.dial(site) as peer:

        def send(header, frame):
            packet = msgpack.encode([0, [[header, msgpack.encode(frame)]]])
            peer.socket.send(packet + checksum(packet))

        def next_on_channel_2():
            while not (
                found := [data for header, data in msgpack.decode(peer.socket.recv(20)[:-4])[1] if header == 32]
            ):
                pass
            return msgpack.decode(found[0])

        peer.socket.send(b"\0" + msgpack.encode([*hello, "a field from a later version"]))
        assert peer.greeting().version == 4
        send(2 * 16 + 8, [10, "link", "version-4", None, False, "store"])
        assert next_on_channel_2() == [11, [0, 0, [], ["", []], [[], None], [], None, 0]]
        send(2 * 16, [17, ["plain/link", ["plain", "/", None], "store"]])
        send(2 * 16, [12, 0, [255], [["", b"key", b"body"]], True])
        tag, _, *answer = next_on_channel_2()
        assert (tag, answer) == (13, [1, []])
    (got,) = amqp.take(site, "version-4", 1)
    assert (got.body, got.properties.message_id) == (b"body", "store-ff")


@pytest.mark.parametrize("version", [1, 2, frames.VERSION + 1])
def test_a_dialler_of_another_version_is_told_which_site_to_upgrade(site, version):
    with SitePeer.dial(site) as peer:
        own_name = peer.hello().card.site
    with SitePeer.dial(site, "other") as peer, pytest.raises(Ended) as refusal:
        peer.hello(version=version)
    assert f"site other speaks version {version} of the site protocol" in str(refusal.value)
    assert str(refusal.value).endswith(f"of site {'other' if version < frames.VERSION else own_name}")


def test_a_dialled_site_of_another_version_is_left_and_the_link_says_why(make_site):
    with listening("other") as (port, accept):
        shovel = f"shovels: {{move: {{from: {{queue: out}}, to: {{remote: other, queue: in}}, {QUICK_RETRY}}}}}"
        site = make_site("site: own\n" + remote("other", port) + shovel)
        amqp.publish(site, "out", [b"waits"])
        for version, older in ((1, "other"), (2, "other"), (frames.VERSION + 1, "own")):
            accept().welcome(version)
            link = link_of(site, error=saying(f"site other speaks version {version} of the site protocol"), backlog=1)
            assert f"upgrade the crossdock of site {older}" in link["error"]


def test_receipts_are_kept_until_the_sender_has_settled(site):
    def kept(peer):
        position = peer.position
        return position.count, position.settled, [(at, codec.serials_from(steps)) for at, steps in position.receipts]

    with SitePeer.dial(site) as peer:
        peer.hello()
        peer.batch(peer.offer(peer.name), numbered(11, 12, 15, 14))
        assert peer.expect(frames.Answer).counted == 4
    for settled, left in ((0, [(0, [11, 12, 15, 14])]), (1, [(1, [12, 15, 14])]), (99, [])):
        with SitePeer.dial(site, peer.name) as peer:
            peer.hello()
            peer.tell(peer.offer(peer.name), frames.Settled(0, settled))
            peer.offer(peer.name)
            assert kept(peer) == (4, min(settled, 4), left)
            peer.offer(peer.name, store="another")
            assert kept(peer) == (0, 0, [])


def test_a_batch_on_a_replaced_channel_is_not_taken(site):
    with SitePeer.dial(site) as peer:
        peer.hello()
        stale = peer.offer(peer.name)
        channel = peer.offer(peer.name)
        peer.batch(stale, numbered(1))
        peer.batch(channel, numbered(2))
        assert (peer.expect(frames.Answer).counted, peer.channel) == (1, channel)
    assert amqp.depth(site, peer.name) == 1
    assert bodies_of(amqp.take(site, peer.name, 1)) == [b"2"]


def _hello(name):
    return b"\0" + msgpack.encode([1, frames.VERSION, [name, "s", "r", 0, 1], None, "", "/", "h", [], 1, 1])


BAD_GREETINGS = {
    "text": ("text", "not a greeting"),
    "an unknown form": (b"\xff\xff", "not a greeting"),
    "a packet": (codec.encode_packet(0, []), "not a greeting"),
    "garbage": (b"\0garbage", "a frame is broken"),
    "deep": (b"\0" + b"\x91" * 20_000, "a frame is broken"),
    "no zstd": (b"\2not zstd at all", "a frame is broken"),
    "expands": (b"\2" + zstandard.compress(bytes(100 << 20)), "larger than 262144 bytes"),
    "no size": (b"\2" + zstandard.ZstdCompressor(write_content_size=False).compress(b"a"), "does not state its size"),
    "large": (b"\0" + bytes(codec.GREETING_BYTES + 1), "larger than 262144 bytes"),
    "a welcome": (codec.encode_greeting(frames.Welcome(4, frames.Card("a", "s", "r", 0, 1))), "must be a hello"),
    "a bad name": (_hello("a.b"), "matching regex"),
}


@pytest.mark.parametrize("name", BAD_GREETINGS)
def test_a_bad_greeting_is_told_why_and_ends_only_its_connection(site, name):
    message, cause = BAD_GREETINGS[name]
    with SitePeer.dial(site) as peer:
        peer.socket.send(message)
        with pytest.raises(Ended, match=cause):
            peer.greeting()
    with SitePeer.dial(site) as peer:
        assert isinstance(peer.hello(), frames.Welcome)


def test_a_web_page_cannot_link_in(site):
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws://127.0.0.1:{site.port('http')}/link", origin="http://localhost", proxy=None).__enter__()


def test_after_a_cut_a_link_opens_before_the_welcome_and_with_its_last_credit(make_site):
    with listening() as (port, accept):
        shovel = f"shovels: {{move: {{from: {{remote: far, queue: out}}, to: {{queue: in}}, {QUICK_RETRY}}}}}\n"
        site = make_site("site: edge\n" + remote("far", port, timeout="10m") + shovel)
        with accept() as peer:
            peer.welcome()
            request = peer.expect(frames.Request)
            assert (request.store, request.allowed) == ("store", 0)
            peer.tell(peer.channel, frames.Granted([]))
            credit = peer.expect(frames.Allow).window
        with accept() as peer:
            peer.greeting()
            packet = codec.decode_packet(peer.socket.recv(30))
            while not (opening := [piece for piece in packet.pieces if piece[0] & codec.OPENS]):
                packet = codec.decode_packet(peer.socket.recv(30))
            channel, request = opening[0][0] >> codec.CHANNEL_SHIFT, codec.Assembler().feed(*opening[0], 1 << 20)
            assert (request.store, request.allowed) == ("store", credit)
            peer.socket.send(codec.encode_greeting(frames.Welcome(frames.VERSION, peer.card)))
            peer.tell(channel, frames.Granted([]))
            peer.batch(channel, numbered(1, 2))
            assert bodies_of(amqp.take(site, "in", 2)) == [b"1", b"2"]


def test_a_request_that_has_assumed_another_store_is_refused(site):
    with SitePeer.dial(site) as peer:
        peer.hello()
        with pytest.raises(Ended, match="its store has been replaced"):
            peer.request("assumed", store="former")
