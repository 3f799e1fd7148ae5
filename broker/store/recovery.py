"""Reading the pages back at start-up."""

import logging

from msgspec import msgpack

from broker.store import rows
from broker.store.blocks import ENVELOPE_BYTES, INDEX_BITS
from broker.store.page_summary import PageSummary
from broker.store.pages import HEADER, PACKED, Page, Pages

log = logging.getLogger("crossdock.store")


async def recover_pages(pages: Pages) -> dict[int, list[Page]]:
    """Every queue's pages, oldest first and wholly cold, by queue id. Transient entries are dropped."""
    decode = msgpack.Decoder(PageSummary).decode
    summaries = {
        number: None if payload is None else decode(payload)
        for number, payload in pages.journal.scan(rows.PAGE_SUMMARY)
    }
    damaged = {number for number, summary in summaries.items() if summary is None}
    for number in damaged:
        summaries[number] = await _rebuild_summary(pages, number)
    # Every page must hold its blocks before any lets go, or a shared block would be deleted.
    found = [Page(pages, number, summary) for number, summary in summaries.items() if summary is not None]
    pages.blocks.restore_sparse()
    by_queue: dict[int, list[Page]] = {}
    for page in found:
        if page.number in damaged:
            page.touch()
        page.cold, page.end = page.summary.live, page.summary.count
        if not page.summary.has_durable:
            page.discard()
        elif page.summary.has_transient:
            await _drop_transient(pages, page)
        if page.cold:
            by_queue.setdefault(page.summary.queue_id, []).append(page)
    return by_queue


async def _drop_transient(pages: Pages, page: Page) -> None:
    packed = (await pages.read_entries([page])).get(page.number)
    if packed is not None:
        page.summary.has_transient = False
        for slot, fields in page.live_slots(packed, 0, page.end):
            if not fields[5]:
                page.settle_unread(slot, fields)


async def _rebuild_summary(pages: Pages, number: int) -> PageSummary | None:
    """Without its marks, all of a page counts as unsettled: a repeat does less harm than a loss."""
    packed = (await pages.journal.read(rows.PAGE_ENTRIES, [number])).get(number)
    if packed is None:
        log.error("both rows of page %d in the store are damaged; up to 1,024 queued messages are lost", number)
        pages.journal.put(rows.PAGE_SUMMARY, number, None)
        return None
    queue_id, priority = HEADER.unpack_from(packed)
    summary = PageSummary(queue_id, priority, has_durable=True, has_transient=True)
    for _, address, size, stamp, expires, _ in PACKED.iter_unpack(packed[HEADER.size :]):
        summary.count = summary.live = summary.count + 1
        summary.live_bytes += size
        summary.stamp = summary.stamp or stamp
        summary.expires = summary.expires or expires
        summary.held[address >> INDEX_BITS] = summary.held.get(address >> INDEX_BITS, 0) + size + ENVELOPE_BYTES
    log.error("page %d in the store is damaged; up to %d messages may be delivered again", number, summary.count)
    return summary
