"""A link with nothing to do costs nothing, and misses nothing for that."""

import asyncio

from gateway.links.runner import Link
from gateway.links.status import State
from tests.gateway.in_process import on_virtual_time, send, start


def shovels(count, settings=""):
    lines = (f"  s{n}: {{from: {{queue: in{n}}}, to: {{queue: out{n}}}, {settings}}}\n" for n in range(count))
    return "store: memory\nshovels:\n" + "".join(lines)


def status_of(site, name="s0"):
    return site.links.by_name[name][0].status()


@on_virtual_time
async def test_idle_links_are_neither_woken_nor_asked(monkeypatch):
    asked, current_report, loop = [], Link._current_report, asyncio.get_running_loop()
    monkeypatch.setattr(Link, "_current_report", lambda link: asked.append(link.name) or current_report(link))
    site = await start(shovels(300))
    for number in range(300):
        send(site, f"in{number}")
    await asyncio.sleep(10)
    assert site.links.moved() == 300
    asked.clear()
    before = loop.steps
    await asyncio.sleep(30)
    assert asked == []
    assert loop.steps - before < 30 * 40  # the site's own few timers

    send(site, "in7")
    await asyncio.sleep(10)
    assert set(asked) == {"s7"}
    assert status_of(site, "s7").moved == 2


@on_virtual_time
async def test_a_resting_link_forgets_ids_on_time_unless_it_is_paused():
    site = await start(shovels(1, "dedup: 160s"))

    async def passes(after):
        await asyncio.sleep(after)
        moved = site.links.moved()
        send(site, "in0", b"id")
        await asyncio.sleep(0.1)
        return site.links.moved() > moved

    assert [await passes(after) for after in (0, 155, 6)] == [True, False, True]
    site.links.set_paused("s0", True)
    await asyncio.sleep(500)
    site.links.set_paused("s0", False)
    assert not await passes(1)
    await asyncio.sleep(200)
    assert site.links.by_name["s0"][0].link_state.dedup.held_ms() == 0  # with nobody asking the link


@on_virtual_time
async def test_what_waits_for_a_paused_link_is_counted():
    site = await start(shovels(3))
    site.links.set_paused("s1", True)
    await asyncio.sleep(10)
    send(site, "in1")
    send(site, "in1")
    await asyncio.sleep(10)
    assert site.sampler.past(5).series["backlog"][-1] == 2
    assert (status_of(site, "s1").state, status_of(site, "s1").backlog) == (State.PAUSED, 2)
    site.links.set_paused("s1", False)
    await asyncio.sleep(10)
    assert (site.sampler.past(5).series["backlog"][-1], site.links.moved()) == (0, 2)
