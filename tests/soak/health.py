"""Whether what the sites say of their health agrees with the ledger."""

from tests.soak import layout

# The run's own settings and faults cause these, and they concern no confirmed message.
_EXPECTED = ("dedup-cut-short:", "dropped:publisher left while blocked", "dropped:slow subscriber")


def with_a_flood_held_up(statuses):
    """The ledger has the flood outstanding behind the hub's full queues, and nothing else. Returns what disagrees."""
    wanted = {"depot": {f"link-down:{link}" for link in layout.FLOOD_LINKS}, "hub": {"site-held-up:depot"}}
    return _differences(statuses, wanted)


def at_rest(statuses):
    """The ledger has nothing outstanding, parked or lost."""
    return _differences(statuses, {})


def _differences(statuses, wanted):
    found = []
    for site, status in statuses.items():
        problems = {each["id"]: each["text"] for each in status["problems"] if not each["id"].startswith(_EXPECTED)}
        its = wanted.get(site, set())
        found += [f"{site} does not report {id}" for id in sorted(its - problems.keys())]
        found += [f"{site} reports that {text}" for id, text in problems.items() if id not in its]
        if status["healthy"] == bool(its):
            found.append(f"{site} says that it is {'healthy' if status['healthy'] else 'unhealthy'}")
    return found
