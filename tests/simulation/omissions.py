"""The product with one delivery rule left out. Each takes pytest's `monkeypatch`."""

import asyncio
from typing import NamedTuple

from adapters.link.receipts import Receipts
from msgspec.structs import replace

from adapters.link.local import federated
from adapters.link.local.queue import LocalSource
from adapters.site.server.ends import ServedDestination
from adapters.site.server.server import InboundPeer
from broker.federation import interest, outbound, seen
from broker.queues.queue import Queue
from broker.queues.subscription import Outcome
from broker.routing.federate import VhostFederation
from broker.routing.publish import PublishPipeline
from broker.routing.retained import Retained
from broker.runtime import backpressure
from broker.session.federation import Departures
from broker.store.journal import Journal
from broker.store.records import Records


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


def _never_store(patch, kind):
    @_around(patch, Records, "put_later")
    def _(put_later, records, its_kind, *rest):
        if its_kind != kind:
            put_later(records, its_kind, *rest)


@omission("shovels", 6, "loss")
def a_site_answers_before_its_commit(patch):
    @_around(patch, ServedDestination, "answered")
    def _(answered, end, *rest):
        end._broker.after_commit = asyncio.get_running_loop().call_soon
        answered(end, *rest)
        del end._broker.after_commit


@omission("shovels", 1, "loss")
def a_duplicate_is_confirmed_while_its_original_is_being_written(patch):
    @_around(patch, Journal, "after_commit")
    def _(after_commit, journal, callback):
        is_publisher = getattr(getattr(callback, "func", None), "__name__", "") == "append"
        if is_publisher and not journal._has_changes():
            asyncio.get_running_loop().call_soon(callback)
        else:
            after_commit(journal, callback)


@omission("shovels", 3, "phantom", "repeat")
def links_read_what_is_not_committed(patch):
    @_around(patch, LocalSource, "__init__")
    def _(init, source, *rest, **named):
        init(source, *rest, **named)
        source._later = asyncio.get_running_loop().call_soon


@omission("shovels", 6, "repeat")
def receipts_are_not_stored(patch):
    patch.setattr(Receipts, "_save", lambda _: None)


@omission("shovels", 14, "repeat")
def receipts_go_before_the_settlement_is_stored(patch):
    @_around(patch, LocalSource, "settle")
    def _(settle, source, serials):
        settle(source, serials)
        if source._is_open:
            source._listener.forgotten(serials)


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
def the_hello_clears_no_receipts(patch):
    @_around(patch, Receipts, "attach")
    def _(attach, receipts, store, unsettled):
        return attach(receipts, store, receipts._by_store.get(store, ())) & set(unsettled)


@omission("shovels", 6, "repeat")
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


@omission("shovels", 1, "repeat")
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


@omission("exchanges", 1, "loss")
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


@omission("forgetting", 1, "loss")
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


@omission("retained", 1, "divergence", "repeat")
def the_last_retained_value_to_arrive_wins(patch):
    @_around(patch, Retained, "set")
    def _(set_value, retained, message):
        retained.is_news = lambda _: True
        set_value(retained, message)
        del retained.is_news


@omission("retained", 0, "divergence")
def a_clear_leaves_no_tombstone(patch):
    patch.setattr(Retained, "keeps_tombstones", property(lambda _: False, lambda *_: None), raising=False)


@omission("retained", 0, "divergence")
def no_snapshot_is_exchanged(patch):
    patch.setattr(Departures, "send_newer_retained", lambda *_: None)
