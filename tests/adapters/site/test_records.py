"""What a site stores of other sites and their links: receipts, those of format 1 too, and what a peer can inflate."""

import random

import pytest
from msgspec import msgpack

from adapters.site import codec, frames
from adapters.site import receipts as site_receipts
from adapters.site.already_received import AlreadyReceived
from adapters.site.linked_site import count_receipts
from adapters.site.peers import KnownPeers
from adapters.site.receipts import ReceiptBook
from broker.model.memory_cost import memory_cost
from broker.model.message import Hop, Message
from broker.store import rows
from tests.broker.rig import Rig

CARD = frames.Card("edge", "store", "run", 0, 1)


@pytest.fixture
def rig():
    return Rig(None)


def position(book, site, link, store):
    """As the sender reads it."""
    receipts = book.of(site, link)
    receipts.attach(store)
    frame = codec.encode(frames.Accepted(receipts.position(None)))
    return codec.Assembler().feed(codec.RAW, memoryview(frame), len(frame)).position


def received(book, *names):
    found = position(book, *names)
    count_receipts(found)
    return found.count, AlreadyReceived(found).receipts


async def start_on_format_1(rig):
    rig.broker.remember("receipts", b"edge/up", lambda: msgpack.encode({"one": {9, 1 << 62, 5}, "two": {7}}))
    rig.broker.remember("receipts", b"/down", lambda: msgpack.encode({"hub": {3}, "other": set()}))
    await rig.restart()


def is_migrated(book):
    return [
        received(book, *names)
        for names in (("edge", "up", "one"), ("edge", "up", "two"), ("", "down", "hub"), ("", "down", "other"))
    ] == [(3, {5: 1, 9: 2, 1 << 62: 3}), (1, {7: 1}), (1, {3: 1}), (0, {})]


@pytest.mark.parametrize("crashes", [False, True])
async def test_format_1_receipts_become_the_first_positions(rig, crashes):
    async with rig:
        await start_on_format_1(rig)
        assert is_migrated(ReceiptBook(rig.broker))
        await rig.restart(hard=crashes)
        assert is_migrated(ReceiptBook(rig.broker))


async def test_a_link_goes_on_from_migrated_receipts_and_they_are_migrated_only_once(rig):
    async with rig:
        await start_on_format_1(rig)
        receipts = ReceiptBook(rig.broker).of("edge", "up")
        receipts.attach("one")
        receipts.add([11])
        receipts.forget(2, None)
        await rig.restart()
        assert received(ReceiptBook(rig.broker), "edge", "up", "one") == (4, {1 << 62: 3, 11: 4})


async def test_every_position_that_a_receiver_can_reach_is_one_that_a_sender_takes(rig):
    async with rig:
        choose, book, count, wanted = random.Random(1), ReceiptBook(rig.broker), 0, {}
        receipts = book.of("edge", "up")
        receipts.attach("one")
        for _ in range(500):
            roll = choose.random()
            if roll < 0.6:
                receipts.add(serials := [choose.getrandbits(63) for _ in range(choose.randint(1, 4))])
                wanted |= {serial: count + 1 + at for at, serial in enumerate(serials)}
                count += len(serials)
            elif roll < 0.8:
                receipts.skip(count := count + choose.randint(1, 4))
            else:
                receipts.forget(settled := choose.randint(0, count), None)
                wanted = {serial: at for serial, at in wanted.items() if at > settled}
            assert received(book, "edge", "up", "one") == (count, wanted)


async def fill(rig, book, link, store, count):
    receipts = book.of("edge", link)
    receipts.attach(store)
    receipts.add(list(range(count)))
    await rig.broker.stored()


def kept(book):
    return {(link, store) for link, each in book.by_site["edge"].by_link.items() for store in each.by_store}


async def test_the_oldest_unused_position_makes_room_and_leaves_the_store(rig, monkeypatch):
    monkeypatch.setattr(site_receipts, "MOST_POSITIONS", 5)
    async with rig:
        book = ReceiptBook(rig.broker)
        for link, store in (("named", "wiped"), ("named", "s"), ("open", "s"), ("older", "s"), ("newer", "s")):
            await fill(rig, book, link, store, 1)
        await rig.restart()
        book, named = ReceiptBook(rig.broker), ["named", "a", "b", "c", "d"]
        book.of("edge", "open").sessions.add("a receiver")
        for link, gone in (("a", ("named", "wiped")), ("b", ("older", "s")), ("c", ("newer", "s"))):
            before = kept(book)
            assert book.by_site["edge"].make_room_for_link(link, "s", named)
            assert before - kept(book) == {gone}
            await fill(rig, book, link, "s", 1)
        assert not book.by_site["edge"].make_room_for_link("d", "s", named)
        assert book.by_site["another"].make_room_for_link("d", "s", named)
        assert book.by_site["edge"].make_room_for_link("c", "a new store", named)
        await rig.restart()
        assert kept(ReceiptBook(rig.broker)) == {(link, "s") for link in ("named", "open", "a", "b")}


async def test_a_sites_links_share_one_bound_on_receipts(rig, monkeypatch):
    monkeypatch.setattr(site_receipts, "MOST_RECEIPTS_OF_SITE", 250)
    async with rig:
        book, named = ReceiptBook(rig.broker), ["a", "b", "c"]
        site = book.by_site["edge"]
        for link in ("former", "a", "b"):
            await fill(rig, book, link, "s", 100)
        assert site.make_room_for_batch(named) and kept(book) == {("a", "s"), ("b", "s")}
        await fill(rig, book, "c", "s", 100)
        assert not site.make_room_for_batch(named)
        book.of("edge", "a").forget(100, None)
        assert site.make_room_for_batch(named)


async def test_no_sum_of_reported_losses_fails_a_commit(rig, caplog):
    caplog.set_level("CRITICAL")
    async with rig:
        known = KnownPeers(rig.broker)
        other = known.meet(CARD)
        for _ in range((1 << 64) // frames.LARGEST_COUNT):
            known.record_loss(other, frames.LARGEST_COUNT)
        await rig.restart()
        other = KnownPeers(rig.broker).by_site["edge"]
        assert other.lost_here == other.ever_lost_here == frames.LARGEST_COUNT


async def test_only_the_latest_of_a_sites_names_for_this_one_are_kept(rig):
    async with rig:
        known = KnownPeers(rig.broker)
        other = known.meet(CARD)
        for number in range(1000):
            known.record_backlog(other, f"name-{number}", frames.Standing(1, 0, 0))
        assert list(other.backlogs) == [f"name-{number}" for number in range(1000 - 64, 1000)]


_LARGE = "a" * (200 << 10)
ENVELOPES = {
    "id": _LARGE.encode(),
    "minted": _LARGE.encode(),
    "origin": _LARGE,
    "path": (Hop("a", "/", "", _LARGE),),
    "added": {"a": [_LARGE]},
    "more_keys": (_LARGE[:60_000].encode(),) * 4,
    "version": (1, _LARGE),
}


@pytest.mark.parametrize("field", ENVELOPES)
async def test_a_large_envelope_counts_in_memory_and_fills_a_block(rig, field):
    message = Message("", b"q", b"", **{"origin": "edge", field: ENVELOPES[field]})
    assert memory_cost(message) > len(_LARGE) - 1024
    async with rig:
        rig.session.ensure_queue("q")
        for _ in range(3):
            rig.session.publish_inbound(message, "q")
        await rig.broker.stored()
        assert len(list(rig.store.scan(rows.BLOCK, rows.BLOCK + rows.LAST_NUMBER))) == 3
