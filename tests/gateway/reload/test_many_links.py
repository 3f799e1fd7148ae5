"""A reload does work for the links that change, and does that in turns."""

from pathlib import Path

from gateway.reload.snapshot import differences
from tests.fuzz.rig import routes_of
from tests.gateway.in_process import most_calls_in_a_turn, on_virtual_time, start
from tests.gateway.links.test_rest import shovels


def test_only_what_differs_is_outlined():
    text = "site: a\nremotes: {far: 'crossdock://127.0.0.1:1'}\nqueues: {same: , other: {max_length: 1}}\n" + shovels(3)
    text += "  up: {from: {topic: t}, to: {remote: far, queue: q}}\n"

    def outlined(old, new):
        outlines = differences(routes_of(text), routes_of(text.replace(old, new)), Path(), "salt")
        return [[part.name for part in each.parts if part.kind in ("link", "queue", "buffer")] for each in outlines]

    assert outlined("  s2:", "  s9:") == [["s2"], ["s9"]]
    assert outlined("max_length: 1", "max_length: 2") == [["other"], ["other"]]
    assert outlined("127.0.0.1:1", "127.0.0.1:2") == [["up", "up.buffer"], ["up", "up.buffer"]]
    assert outlined("  s1: {", "  s1: {was: old, ") == [["s1"], ["s1"]]


@on_virtual_time
async def test_links_that_all_change_stop_and_start_in_turns():
    count, site = 600, await start(shovels(600))
    links, routes = site.links, routes_of(shovels(count, "window: 7"))
    plan = links.renames.plan(routes)
    stopping = await most_calls_in_a_turn(links.stop_changed(plan))
    links.take_on(plan, routes.vhosts)
    starting = await most_calls_in_a_turn(links.start_changed())
    assert max(stopping, starting) < 60 * count
    assert [flows[0].shovel.window for flows in links.by_name.values()] == [7] * count
