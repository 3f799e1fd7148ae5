"""A site that uses ever more link names leaves only so much at the site that it dials."""

from adapters.site import receipts, settlement
from adapters.site.server import server
from tests.simulation.routes import Route
from tests.simulation.world import play


def pulling(kind, ending):
    """Of three names in turn, where there is room for two."""

    async def story(world):
        world.shrink(server, "MAX_LINKS", 2)
        hub, edge = world.add_sites(2)
        route = Route(world, "m", kind, hub, edge, edge, world.link_settings())
        shovel = edge.file["shovels"]["m"]
        await world.start()
        for name in ("second", "third"):
            await world.settle()
            route.publish()
            await world.settle()
            edge.restart_with(shovels={name: shovel})
        await ending(world, hub, edge)

    if (error := play(story, 1)[1]) is not None:
        raise error


def test_the_oldest_former_name_makes_room_for_good():
    async def ending(world, hub, edge):
        for _ in range(2):
            await world.settle()
            assert list(hub.vhost.delivered.owners()) == ["b/second", "b/third"]
            assert [cursor.owner for cursor in hub.vhost.cursors.all()] == ["b/second", "b/third"]
            assert not hub.vhost.queues, "no page is left without an owner"
            hub.crash()

    pulling("stream", ending)


def test_a_former_name_counts_until_its_buffer_is_deleted():
    async def ending(world, hub, edge):
        def is_refused():
            return edge.is_up and "pull over at most 2 links" in (next(edge.links.statuses()).error or "")

        await world.until(is_refused, "the third name is let in")
        hub.do(hub.vhost.delete_queue, hub.vhost.queues["crossdock.b.second"])
        await world.settle()
        assert list(hub.vhost.delivered.owners()) == ["b/m", "b/third"]

    pulling("buffer", ending)


def test_a_push_waits_while_the_sites_other_links_have_too_many_receipts():
    async def story(world):
        world.shrink(receipts, "MOST_RECEIPTS_OF_SITE", 10)
        world.shrink(settlement, "_RECEIPTS_ALONG", 64)
        hub, edge = world.add_sites(2)
        first, second = [Route(world, name, "queue", edge, hub, edge, world.link_settings((20,))) for name in "mn"]
        await world.start()
        await world.settle()
        for _ in range(7):
            first.publish()
        await world.settle()
        name = second.publish()
        await world.until(lambda: "messages unsettled" in str([*edge.links.statuses()]), "the second link is let in")
        edge.restart_with(shovels={"n": edge.file["shovels"]["n"]})
        await world.until(second.consumed, "the former link's receipts stay")
        assert [note.name for note in second.consumed()] == [name]

    assert play(story, 1)[1] is None
