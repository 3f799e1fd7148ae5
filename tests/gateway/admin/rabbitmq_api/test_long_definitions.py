"""Definitions that take several turns of the loop to import and to export."""

from types import SimpleNamespace
from unittest.mock import Mock

from broker.model.settings import Binding
from gateway.admin.rabbitmq_api.changes import BindingForm, Changes, QueueForm
from tests.broker.rig import Rig

COUNT = 1200


def definitions():
    names = [f"q{number:04}" for number in range(COUNT)]
    arguments = {"x-queue-type": "classic", "x-max-length": 5}
    return {
        "queues": [{"name": name, "durable": True, "arguments": arguments} for name in names],
        "bindings": [{"source": "amq.direct", "destination": name, "routing_key": name} for name in names],
    }


def test_they_are_imported_whole_or_not_at_all_and_exported_as_they_came(api):
    vhost, given = api.vhost(), definitions()
    path = f"definitions/{vhost}"
    faulty = given | {"bindings": [*given["bindings"], {"source": 7}]}
    assert f"$.bindings[{COUNT}].source" in api.refusal(400, "POST", path, faulty)
    assert api.get(path)["queues"] == []
    api.ok("POST", path, given)
    exported = api.get(path)
    for kind, entries in given.items():
        assert [{name: each[name] for name in entries[0]} for each in exported[kind]] == entries
    api.ok("DELETE", f"vhosts/{vhost}")


async def test_what_a_client_does_between_the_check_and_the_change_stands():
    async with Rig(None) as rig:
        site = SimpleNamespace(broker=rig.broker, authenticator=SimpleNamespace(stored=None, vhosts=["/"]))
        changes = Changes(site, Mock())  # a scope that allows everything
        rig.declare("deleted")
        for name in ("taken", "free"):
            changes.queue(QueueForm(name, "/", durable=True))
        for name in ("deleted", "free"):
            changes.binding(BindingForm("/", "amq.fanout", name))
        rig.declare("taken", max_length=5)
        rig.session.delete_queue("deleted")
        await changes.apply_in_turns()
        assert changes.overtaken == [("queue", "/", "taken")]
        assert rig.session.inspect_queue("taken").settings.max_length == 5
        assert not rig.session.has_queue("deleted")
        assert rig.session.bindings_to("free") == [Binding("amq.fanout", "free")]
