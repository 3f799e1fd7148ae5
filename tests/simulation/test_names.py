"""A site that pulls under ever new link names leaves only so much behind at the site that it dials."""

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
            return edge.is_up and "pull over at most 2 links" in (edge.links.statuses()[0].error or "")

        await world.until(is_refused, "the third name is let in")
        hub.do(hub.vhost.delete_queue, hub.vhost.queues["crossdock.b.second"])
        await world.settle()
        assert list(hub.vhost.delivered.owners()) == ["b/m", "b/third"]

    pulling("buffer", ending)
