"""Which tests share a worker, and which go first. A plugin for `pytest -n N --dist loadgroup`."""

import gc

import pytest

PEER_FIXTURES = {"rabbitmq", "oldest_rabbitmq", "mosquitto", "nats_server", "newest_nats_server", "artemis", "postgres"}
# These take longest. Each starts at once on a worker of its own, so that none is left to run alone at the end.
_FIRST = (
    "rabbitmq",
    "rabbitmq-clients",
    "tests/soak",
    "dashboard",
    "activemq",
    "postgres",
    "artemis",
    "oldest_rabbitmq",
)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the groups that have the most tests


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported and collected stays to the end, so looking for garbage in it only takes time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in its own hook of this name.
def pytest_collection_modifyitems(config, items):
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        names = {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}
        if names & PEER_FIXTURES:
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.timeout(600))  # The first one pays for the installation.
        if not item.get_closest_marker("xdist_group") and (group := _group_for(item, names)):
            item.add_marker(pytest.mark.xdist_group(group))
    if hasattr(config, "workerinput"):
        items.sort(key=_turn)


def _group_for(item, names):
    """Tests that share something costly stay together, or each worker would set it up and keep it running."""
    folder = item.nodeid.rpartition(".py::")[0].rpartition("/")[0]
    if heavy := names & {"oldest_rabbitmq", "artemis"}:
        return min(heavy)
    if "rabbitmq" in names:  # one worker for all of them would take longer than the rest of the suite
        return "rabbitmq" if folder.endswith(("/remote", "/link")) else "rabbitmq-clients"
    if folder == "tests/soak":
        return folder
    if any(definitions[-1].scope == "module" for definitions in item._fixtureinfo.name2fixturedefs.values()):
        return item.module.__name__
    if "postgres" in names:
        return "postgres"
    if "make_session_site" in names:
        return folder
    # In each process that runs one, Hypothesis first parses every module of the project, for constants to try.
    return "hypothesis" if getattr(item.obj, "is_hypothesis_test", False) else None


def _turn(item):
    """The longest groups, the other groups, the slow tests, and last the quick ones, which fill the gaps."""
    if marker := item.get_closest_marker("xdist_group"):
        return _FIRST.index(marker.args[0]) if marker.args[0] in _FIRST else len(_FIRST)
    return len(_FIRST) + (1 if item.get_closest_marker("slow") else 2)
