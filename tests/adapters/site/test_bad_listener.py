"""A site that was dialled sends what it may not. The link says why, loses nothing, and goes on at its next try."""

import contextlib
import itertools
from functools import partial

import pytest
from msgspec.structs import replace
from websockets.exceptions import ConnectionClosed

from adapters.link.contract import SourceReport
from adapters.site import codec, frames
from tests.adapters.site.mistakes import OF_A_RECEIVER, OF_A_SENDER, OF_ANY_SITE, POSITIONS, SMALL, telling
from tests.gateway.links.pairs import link_of, remote, saying
from tests.support import amqp
from tests.support.amqp import bodies_of
from tests.support.site_peer import Ended, listening

RETRY = "retry: {first: 10ms, max: 10ms}"
_STORES = itertools.count()


class Dialled:
    """A site with the link `move`, whose every try the test answers."""

    def __init__(self, make_site, port, accept, ends, more="", retry=RETRY):
        shovel = f"shovels: {{move: {{{ends}, {retry}}}}}\n"
        self.site, self.accept = make_site("site: edge\n" + remote("far", port, timeout="10m") + shovel + more), accept

    @contextlib.contextmanager
    def next_try(self, store):
        """Gives the peer, with the link's channel as its `channel`, and the frame that opened that."""
        with self.accept() as peer:
            peer.card = replace(peer.card, store=store)
            peer.welcome()
            opening = peer.expect(frames.Offer | frames.Request)
            if isinstance(opening, frames.Request) and opening.store != store:
                peer.tell(peer.channel, frames.Detach("its store has been replaced"))
                while not isinstance(opening := peer.hear(), frames.Request):
                    pass
            yield peer, opening

    def says(self, cause, peer, mistake):
        with contextlib.suppress(ConnectionClosed):
            mistake()
        with pytest.raises(Ended):
            peer.expect(())
        link_of(self.site, error=saying(cause))


@pytest.fixture
def store():
    """What a site keeps for one store has no bearing on the next test's."""
    return f"store-{next(_STORES)}"


@pytest.fixture(scope="module")
def puller(make_module_site):
    with listening() as (port, accept):
        yield Dialled(make_module_site, port, accept, "from: {remote: far, queue: out}, to: {queue: in}")


@pytest.fixture(scope="module")
def pusher(make_module_site):
    with listening() as (port, accept):
        yield Dialled(make_module_site, port, accept, "from: {queue: out}, to: {remote: far, queue: in}")


def grant(peer):
    peer.tell(channel := peer.channel, frames.Granted([]))
    peer.expect(frames.Allow)
    return channel


MISTAKES = {
    **OF_ANY_SITE,
    **OF_A_SENDER,
    "a channel opened": (telling(frames.Detach(), on=99, flags=codec.OPENS), "only the dialler can open"),
    "a standing": (telling(frames.Standing(0, 0, 0), on=0), "only a dialler may send"),
    "a serial twice": (telling(frames.Batch(0, [1, 0], [SMALL] * 2)), "came again before it was answered"),
    "a negative serial lost": (telling(frames.Lost([-1])), "a serial is out of range"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_what_was_pulled_before_a_mistake_stays_and_the_link_goes_on(puller, store, name):
    mistake, cause = MISTAKES[name]
    with puller.next_try(store) as (peer, _):
        peer.batch(channel := grant(peer), {1: replace(SMALL, body=b"before")})
        peer.expect(frames.Answer)
        puller.says(cause, peer, lambda: mistake(peer, channel))
    with puller.next_try(store) as (peer, request):
        peer.batch(grant(peer), {2: replace(SMALL, body=b"after")})
        assert (request.position.count, peer.expect(frames.Answer).counted) == (1, 1)
    assert bodies_of(amqp.take(puller.site, "in", 2)) == [b"before", b"after"]


@pytest.mark.parametrize("name", OF_A_RECEIVER)
def test_what_was_pushed_before_a_mistake_goes_again(pusher, store, name):
    answer, cause = OF_A_RECEIVER[name]
    with pusher.next_try(store) as (peer, _):
        peer.tell(channel := peer.channel, frames.Accepted(frames.Position()))
        amqp.publish(pusher.site, "out", [b"kept"])
        (serial,) = peer.expect(frames.Batch).serials
        pusher.says(cause, peer, lambda: peer.tell(channel, answer(serial)))
    is_sent(pusher, store, b"kept")


@pytest.mark.parametrize("name", POSITIONS)
def test_nothing_is_settled_by_a_position_that_cannot_be(pusher, store, name):
    position, cause = POSITIONS[name]
    with pusher.next_try(store) as (peer, _):
        amqp.publish(pusher.site, "out", [b"kept"])
        pusher.says(cause, peer, lambda: peer.tell(peer.channel, frames.Accepted(position)))
    is_sent(pusher, store, b"kept")


def test_a_link_goes_on_from_the_largest_count_that_it_takes_and_from_none_after_that(pusher, store):
    amqp.publish(pusher.site, "out", [b"kept"])
    is_sent(pusher, store, b"kept", frames.LARGEST_JUMP)
    with pusher.next_try(store) as (peer, _):
        peer.tell(channel := peer.channel, frames.Accepted(frames.Position()))
        assert peer.expect(frames.Skip).count == frames.LARGEST_JUMP
        assert bodies_of(peer.expect(frames.Batch).messages) == [b"kept"]
        peer.tell(channel, frames.Answer(0, 1))


def is_sent(pusher, store, body, count=0):
    with pusher.next_try(store) as (peer, _):
        peer.tell(channel := peer.channel, frames.Accepted(frames.Position(count)))
        assert bodies_of(peer.expect(frames.Batch).messages) == [body]
        peer.tell(channel, frames.Answer(0, 1))
        link_of(pusher.site, backlog=0)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [(frames.Accepted(frames.Position()), "answered out of turn"), (frames.Granted([-1]), "a serial is out of range")],
)
def test_a_bad_reply_to_a_request(puller, store, reply, cause):
    with puller.next_try(store) as (peer, _):
        puller.says(cause, peer, lambda: peer.tell(peer.channel, reply))


def test_a_batch_needs_credit(puller, store):
    early = frames.Granted([]), frames.Batch(0, [1], [SMALL])
    with puller.next_try(store) as (peer, _):
        pieces = [(peer.channel, codec.RAW, codec.encode(frame)) for frame in early]
        puller.says("before its link had credit", peer, lambda: peer.packet(*pieces))


def test_a_loss_may_be_told_in_the_packet_of_the_grant(puller, store):
    with puller.next_try(store) as (peer, _):
        channel = peer.channel
        peer.packet(*[(channel, codec.RAW, codec.encode(frame)) for frame in (frames.Granted([1]), frames.Lost([1]))])
        peer.expect(frames.Allow)
        peer.batch(channel, {2: SMALL})
        assert bodies_of(amqp.take(puller.site, "in", 1)) == [SMALL.body]


def test_only_so_many_losses_wait_for_the_links_first_credit(puller, store):
    early = frames.Granted([]), frames.Lost([1] * frames.MOST_LISTED), frames.Lost([1])
    with puller.next_try(store) as (peer, _):
        pieces = [(peer.channel, codec.RAW, codec.encode(frame)) for frame in early]
        puller.says("messages are unsettled", peer, lambda: peer.packet(*pieces))


def test_reported_figures_are_kept_to_what_a_frame_can_pass_on(puller, store):
    with puller.next_try(store) as (peer, _):
        peer.tell(grant(peer), frames.Status(SourceReport((1 << 64) - 1, -(1 << 63), -5)))
        link = link_of(puller.site, backlog=lambda backlog: backlog > 0)
        assert link["backlog"] < frames.LARGEST_COUNT and link["oldest_seconds"] >= 0 and link["dropped"] >= 0


@pytest.mark.parametrize(
    ("greeting", "cause"),
    [
        (b"\0garbage", "a frame is broken"),
        (codec.encode_packet(0, []), "not a greeting"),
        (b"\0" + bytes(codec.GREETING_BYTES + 1), "larger than 262144 bytes"),
        (b"\0" + codec.encode([1, 4, ["a", "s", "r", 0, 1], None, "", "/", "h", [], 1, 1]), "with a welcome"),
        (codec.encode_greeting(frames.Goodbye("two\nlines")), "two\\nlines"),
    ],
    ids=range(5),
)
def test_a_bad_greeting(puller, greeting, cause):
    with puller.accept() as peer:
        peer.greeting()
        peer.socket.send(greeting)
        link_of(puller.site, error=saying(cause))


@pytest.mark.parametrize("field", ["body", "id"])
def test_a_sender_that_ignores_its_credit_is_left(make_site, store, field):
    with listening() as (port, accept):
        ends = "from: {remote: far, queue: out}, to: {queue: in}, rate: 1/m, dedup: off"  # so that none is settled
        edge = Dialled(make_site, port, accept, ends, "limits: {memory: 128MiB, message_size: 5MiB}")
        with edge.next_try(store) as (peer, _):
            channel, large = grant(peer), replace(SMALL, **{field: bytes(4 << 20)})
            frame = codec.compress_alone(codec.encode(frames.Batch(0, [1], [large])))
            pieces = [(channel, *frame)] * 60
            edge.says("bytes of a link's messages are unsettled", peer, lambda: peer.packet(*pieces))


def test_a_websocket_message_larger_than_a_packet_ends_the_connection(puller, store):
    with puller.next_try(store) as (peer, _), pytest.raises(ConnectionClosed):
        peer.packet((grant(peer), codec.MORE, bytes(codec.PACKET_BYTES)))
        peer.expect(())
    with puller.next_try(store) as (peer, _):
        grant(peer)


def test_a_cut_is_redialled_at_once_and_a_mistake_ever_later(make_site, store):
    with listening() as (port, accept):
        ends = "from: {remote: far, queue: out}, to: {queue: in}"
        edge = Dialled(make_site, port, accept, ends, retry="retry: {first: 20ms, max: 1h}")
        for _ in range(16):  # after which a growing wait would be minutes
            with edge.next_try(store) as (peer, _):
                grant(peer)
        for _ in range(16):
            with edge.next_try(store) as (peer, _):
                edge.says("a frame is broken", peer, partial(peer.tell, grant(peer), [99]))
            if (edge.site.links()["move"]["next_try_seconds"] or 0) > 0.2:
                return
        pytest.fail("the wait has not grown")
