"""The product with one delivery rule left out. Each takes pytest's `monkeypatch`."""

import asyncio
import math
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from adapters.link.local import federated
from adapters.link.local.queue import LocalSource
from adapters.site import batches, parked, peers, receipts
from adapters.site.already_received import AlreadyReceived
from adapters.site.channel import Channel
from adapters.site.congestion import CongestionWindow
from adapters.site.parts import KeptParts
from adapters.site.receipts import Receipts
from adapters.site.receiver import Receiver
from adapters.site.refill import Refill
from adapters.site.sender import Sender
from adapters.site.server.copies import Copies
from adapters.site.server.ends import ServedDestination
from adapters.site.server.server import InboundPeer
from adapters.site.settlement import Settlement
from broker.federation import interest, outbound, seen
from broker.model.history import History
from broker.queues.delivered import DeliveredLog
from broker.queues.queue import Queue
from broker.queues.subscription import Outcome
from broker.routing.federate import VhostFederation
from broker.routing.publish import PublishPipeline
from broker.routing.retained import Retained
from broker.runtime import backpressure
from broker.session.federation import Departures
from broker.store.journal import Journal
from broker.store.pages import Page
from broker.store.records import Records
from broker.streams.stream import Stream
from gateway.links.dedup import LinkDedup


class Omission(NamedTuple):
    apply: object
    story: str
    likely_seed: int  # it failed when this was written; if it no longer does, others are tried
    harms: tuple


OMISSIONS = {}


def omission(story, likely_seed, *harms):
    def register(apply):
        OMISSIONS[apply.__name__] = Omission(apply, story, likely_seed, harms)
        return apply

    return register


def _around(patch, owner, name):
    """Replaces a method by the decorated function, which gets the original first."""
    original = getattr(owner, name)
    return lambda wrapper: patch.setattr(owner, name, lambda *given, **named: wrapper(original, *given, **named))


def _skip_the_commit_in(patch, owner, name):
    @_around(patch, owner, name)
    def _(method, self, *rest):
        self._broker.after_commit = asyncio.get_running_loop().call_soon
        method(self, *rest)
        del self._broker.after_commit


def _never_store(patch, kind):
    @_around(patch, Records, "put_later")
    def _(put_later, records, its_kind, *rest):
        if its_kind != kind:
            put_later(records, its_kind, *rest)


@omission("shovels", 10, "loss")
def a_site_answers_before_its_commit(patch):
    _skip_the_commit_in(patch, Receiver, "finished")
    patch.setattr(Sender, "_skip", lambda *_: None)  # it would report the loss as that of a restore
    patch.setattr(Page, "mark_from", lambda *_: 0)  # and a refill would make it good
    patch.setattr(peers, "_resumed_at", lambda *_: math.inf)


@omission("shovels", 7, "loss")
def a_duplicate_is_confirmed_while_its_original_is_being_written(patch):
    @_around(patch, Journal, "after_commit")
    def _(after_commit, journal, callback):
        is_publisher = getattr(getattr(callback, "func", None), "__name__", "") == "append"
        if is_publisher and not journal._has_changes():
            asyncio.get_running_loop().call_soon(callback)
        else:
            after_commit(journal, callback)


@omission("shovels", 9, "phantom", "repeat")
def links_read_what_is_not_committed(patch):
    @_around(patch, LocalSource, "__init__")
    def _(init, source, *rest, **named):
        init(source, *rest, **named)
        source._later = asyncio.get_running_loop().call_soon


@omission("shovels", 11, "repeat")
def receipts_are_not_stored(patch):
    def without_receipts(link):
        return msgpack.encode({store: replace(record, receipts=[]) for store, record in link.by_store.items()})

    patch.setattr(Receipts, "_encode", without_receipts)


@omission("relay", 16, "repeat")
def receipts_go_before_the_settlement_is_stored(patch):
    _skip_the_commit_in(patch, Settlement, "plan")


@omission("exchanges", 0, "loss", "repeat")
def serials_start_again_after_a_crash(patch):
    @_around(patch, VhostFederation, "stamped")
    def _(stamped, federation, message):
        copy, state = stamped(federation, message), federation._state
        first = federation.__dict__.setdefault("first_serial", state.last_serial)
        return (
            copy
            if copy is message
            else replace(
                copy, federation_header=replace(copy.federation_header, serial=copy.federation_header.serial - first)
            )
        )


@omission("shovels", 0, "leak")
def receipts_are_never_let_go(patch):
    patch.setattr(Settlement, "_tell", lambda _: None)


@omission("shovels", 2, "repeat")
def claims_end_with_the_connection(patch):
    @_around(patch, Queue, "keep_claims")
    def _(keep_claims, queue, subscription, entries):
        keep_claims(queue, subscription, [])
        queue.settle(entries, Outcome.RELEASED)


@omission("half-open", 0, "repeat", "order")
def an_old_session_lives_on_beside_the_new(patch):
    patch.setattr(InboundPeer, "drop", lambda *_: None)

    @_around(patch, InboundPeer, "end")
    def _(end, peer, reason):
        if not reason.startswith("a newer connection"):
            return end(peer, reason)
        peers = peer._server.inbound[peer._site]
        del peers[peer.hello.remote]
        peer.hello.remote = f"former {id(peer)}"
        peers[peer.hello.remote] = peer
        return None


@omission("shovels", 4, "order")
def the_receiver_goes_on_after_a_refusal(patch):
    @_around(patch, ServedDestination, "failed")
    def _(failed, end, error):
        end._destination._is_open = True
        asyncio.get_running_loop().call_later(0.1, failed, end, error)


@omission("shovels", 4, "repeat")
def a_message_enters_only_the_queues_with_room(patch):
    @_around(patch, PublishPipeline, "_admit")
    def _(admit, pipeline, route, queues, screening, message, keep, linked, *rest):
        return admit(pipeline, route, queues, screening, message, keep, False, *rest)


@omission("disks", 0, "unrest")
def links_are_blocked_with_the_publishers(patch):
    patch.setattr(backpressure, "_LINK_RESERVE", 0)


@omission("exchanges", 0, "repeat")
def there_is_no_seen_set(patch):
    patch.setattr(seen.SeenSet, "add", lambda *_: None)


@omission("exchanges", 0, "repeat")
def the_seen_set_is_not_stored(patch):
    _never_store(patch, seen.RECORD_KIND)


@omission("exchanges", 5, "loss")
def the_seen_set_goes_by_the_publishers_id(patch):
    @_around(patch, VhostFederation, "stamped")
    def _(stamped, federation, message):
        copy = stamped(federation, message)
        return (
            replace(copy, federation_header=replace(copy.federation_header, serial=int(copy.id)))
            if copy.id.isdigit()
            else copy
        )


def _judge_the_forgotten(patch, verdict):
    @_around(patch, seen.SeenSet, "hops_of")
    def _(hops_of, *rest):
        return verdict if (hops := hops_of(*rest)) == seen.FORGOTTEN else hops


@omission("forgetting", 0, "repeat")
def copies_below_the_floor_pass(patch):
    _judge_the_forgotten(patch, seen.UNSEEN)


@omission("forgetting", 0, "loss")
def copies_below_the_floor_are_dropped(patch):
    _judge_the_forgotten(patch, 0)


@omission("hops", 9, "loss")
def a_copy_with_fewer_hops_is_not_forwarded_again(patch):
    patch.setattr(outbound.FederatedExchange, "counts_hops", False)


@omission("exchanges", 0, "stale want", "unrest")
def interest_carries_no_path(patch):
    @_around(patch, interest.Interest, "learn")
    def _(learn, own, selector, teller, ways):
        learn(own, selector, teller, [interest.InterestPath(way.sites[:1], way.reach) for way in ways])


@omission("exchanges", 1, "loss")
def interest_is_not_stored(patch):
    _never_store(patch, outbound.INTEREST_RECORD)


@omission("exchanges", 1, "stale want")
def stored_interest_is_never_withdrawn(patch):
    patch.setattr(federated.FederatedExchangeDestination, "_end_grace", lambda _: None)


@omission("retained", 0, "divergence", "repeat")
def the_last_retained_value_to_arrive_wins(patch):
    @_around(patch, Retained, "set")
    def _(set_value, retained, *rest):
        retained.is_news = lambda _: True
        set_value(retained, *rest)
        del retained.is_news


@omission("retained", 11, "divergence")
def a_clear_leaves_no_tombstone(patch):
    patch.setattr(Retained, "keeps_tombstones", property(lambda _: False, lambda *_: None), raising=False)


@omission("retained", 0, "divergence")
def no_snapshot_is_exchanged(patch):
    patch.setattr(Departures, "has_retained", False)


# Slow lines


@omission("slow", 0, "unrest")
def a_large_body_starts_again_after_a_cut(patch):
    patch.setattr(KeptParts, "keep", lambda *_: None)


@omission("slow-sender", 57, "damage")
def a_large_body_goes_on_from_any_of_its_size(patch):
    patch.setattr(batches, "resume_at", lambda body, has: has.length if has and has.size == len(body) else 0)


@omission("slow", 1, "unrest")
def the_line_is_given_all_at_once(patch):
    patch.setattr(CongestionWindow, "room", lambda *_: 1 << 30)


@omission("slowing", 1, "unrest")
def a_window_that_was_stuck_is_used_again(patch):
    @_around(patch, CongestionWindow, "next_size")
    def _(next_size, window, overdue_before):
        return next_size(window, -math.inf)


@omission("slow", 1, "unrest")
def the_lowest_priority_goes_first(patch):
    @_around(patch, Channel, "wake")
    def _(wake, channel):
        channel.priority = -abs(channel.priority)
        wake(channel)


# A restored receiver


@omission("receiver", 0, "loss")
def nothing_is_refilled(patch):
    patch.setattr(Page, "mark_from", lambda *_: 0)


@omission("receiver", 0, "order")
def the_refill_does_not_go_first(patch):
    @_around(patch, Sender, "send")
    def _(send, sender, deliveries):
        refilling, sender._refilling = sender._refilling, None
        send(sender, deliveries)
        sender._refilling = refilling


@omission("receiver", 16, "loss", "miscount", "repeat")
def a_gap_is_told_before_the_rewind_is_stored(patch):
    _skip_the_commit_in(patch, Sender, "_skip")


@omission("receiver", 61, "loss", "miscount", "repeat")
def the_refill_begins_before_the_rewind_is_stored(patch):
    @_around(patch, Refill, "run")
    async def _(run, refill, position):
        async def at_once():
            del refill._broker.stored

        refill._broker.stored = at_once
        await run(refill, position)


@omission("receiver", 161, "repeat")
def a_gap_is_counted_each_time(patch):
    patch.setattr(DeliveredLog, "_note_gap", lambda *_: None)


@omission("receiver", 91, "miscount", "repeat")
def the_count_passes_what_may_come_again(patch):
    patch.setattr(Sender, "_catch_up", lambda sender: sender._log.catch_up(sender._position.count))


@omission("relay", 129, "repeat", "miscount")
def receipts_go_while_inherited_claims_need_them(patch):
    @_around(patch, Sender, "start")
    def _(start, sender, feeder, stamp, source, unsettled):
        start(sender, feeder, stamp, source, ())


@omission("long-refill", 0, "leak")
def receipts_stay_until_a_refill_ends(patch):
    @_around(patch, Settlement, "plan")
    def _(plan, settlement):
        if not settlement._log.owed:
            plan(settlement)


@omission("receiver", 1, "loss")
def dedup_remembers_what_was_lost(patch):
    patch.setattr(LinkDedup, "forget", lambda *_: None)


def _send_retained_only(patch, after_a_loss):
    @_around(patch, LocalSource, "send_retained")
    def _(send_retained, source, with_clears):
        if with_clears == after_a_loss:
            send_retained(source, with_clears)


@omission("settings", 6, "divergence")
def retained_values_are_not_sent_after_a_loss(patch):
    _send_retained_only(patch, after_a_loss=False)


@omission("settings", 2, "divergence")
def retained_values_are_not_sent_to_a_replacement(patch):
    _send_retained_only(patch, after_a_loss=True)


@omission("settings", 87, "divergence")
def lost_clears_are_not_sent_again(patch):
    @_around(patch, LocalSource, "send_retained")
    def _(send_retained, source, with_clears):
        send_retained(source, False)


# A restored sender


@omission("sender", 0, "repeat")
def there_are_no_floors(patch):
    patch.setattr(AlreadyReceived, "trust_floors", lambda *_: None)


@omission("sender", 2, "loss")
def a_floor_vouches_for_runs_that_it_does_not_name(patch):
    def trust_floors(received, history):
        received._spans = [(0, last) for _, last in received._position.floors.spans]

    patch.setattr(AlreadyReceived, "trust_floors", trust_floors)


@omission("parked", 0, "loss")
def a_floor_vouches_for_what_was_parked(patch):
    patch.setattr(Sender, "parked", lambda *_: None)


@omission("parked", 0, "loss")
def parked_serials_are_not_stored(patch):
    _never_store(patch, parked._KIND)


@omission("parked", 3, "repeat")
def a_serial_stays_listed_as_parked_once_it_has_passed(patch):
    patch.setattr(parked.ParkedSerials, "discard", lambda *_: None)


@omission("diverted", 2, "loss")
def the_receiver_is_not_told_what_a_refill_has_parked(patch):
    patch.setattr(Sender, "_tell_diverted", lambda _: None)


@omission("diverted", 8, "repeat")
def floors_count_only_once_the_sender_knows_that_it_went_back(patch):
    @_around(patch, Sender, "start")
    def _(start, sender, *rest):
        start(sender, *rest)
        if not sender._log.record.has_gone_back:
            sender.received._spans = []


@omission("return", 4, "repeat")
def a_serial_that_no_floor_covers_goes_with_its_receipt(patch):
    patch.setattr(receipts, "MOST_UNCOVERED", 0)


@omission("losses", 20, "miscount")
def the_senders_count_of_a_loss_never_falls(patch):
    @_around(patch, peers.KnownPeers, "learn_loss")
    def _(learn_loss, known_peers, other, ever):
        learn_loss(known_peers, other, max(ever, other.ever_lost_there))


@omission("sender", 36, "loss")
def a_restored_stream_gives_out_its_serials_again(patch):
    patch.setattr(Stream, "resume", lambda _: None)


@omission("rival", 5, "repeat")
def receipts_go_before_floors_cover_them(patch):
    patch.setattr(receipts, "MOST_UNCOVERED", 0)  # in so short a run, that list would make it good

    @_around(patch, Settlement, "plan")
    def _(plan, settlement):
        settlement._last_counted = -1
        plan(settlement)


@omission("sender", 120, "repeat")
def the_count_passes_a_restored_backlog(patch):
    patch.setattr(receipts, "MOST_UNCOVERED", 0)  # in so short a run, that list would make it good
    patch.setattr(AlreadyReceived, "is_ahead_of", lambda *_: False)


@omission("either", 36, "loss")
def a_floor_vouches_for_what_is_owed(patch):
    patch.setattr(History, "before", lambda history, _: history)


@omission("either", 148, "repeat")
def a_refill_has_no_floors(patch):
    @_around(patch, Sender, "_history")
    def _(history, sender):
        return None if sender._log.owed else history(sender)


@omission("either", 128, "repeat")
def only_a_receipt_settles_what_is_owed(patch):
    @_around(patch, Refill, "_is_received")
    def _(is_received, refill, owed, position):
        return owed.fields[0] in refill._settlement.received.receipts and is_received(refill, owed, position)


# Copies


@omission("copies", 0, "trespass", "repeat", "loss")
def a_connection_is_replaced_without_a_probe(patch):
    async def probe(peer):
        peer.end("a newer connection from the same site replaced this one")

    patch.setattr(InboundPeer, "probe", probe)


@omission("copies", 104, "trespass", "repeat", "loss")
def a_known_copy_is_not_barred(patch):
    patch.setattr(Copies, "is_barred", lambda *_: False)
