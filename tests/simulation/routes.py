"""One link between two sites, of any kind and in either direction, and its messages."""

from itertools import pairwise

from msgspec.structs import replace

from broker.model.message import Message
from tests.simulation.loop import check
from tests.simulation.site import Consumed, Published

SHOVELS = ("buffer", "queue", "stream")
KINDS = (*SHOVELS, "federation", "jobs")


class Route:
    """Carries what is published to the exchange `name` at the sender to the queue `name` at the receiver.

    A shovel may be dialled by a third site. It parks a message whose key is `astray`.
    """

    def __init__(self, world, name, kind, sender, receiver, dialler, settings, linger="0s", stream=None):
        self.name, self.kind, self.sender, self.receiver = name, kind, sender, receiver
        self.is_pushed = dialler is sender
        self.messages = {}  # by name, in the order in which they were first published
        self._chance = world.chance

        def at(site):
            return {} if site is dialler else {"remote": dialler.remote(site, linger=linger)}

        everything = {"bind": {"exchange": name, "key": "#"}}
        sender.add("exchanges", name, "topic")
        receiver.add("exchanges", name, "topic")
        receiver.add("queues", name, {"bind": {"exchange": name, "key": "home"}})
        receiver.consume(name)
        if kind in ("queue", "jobs"):
            sender.add("queues", name, everything)
        elif kind == "stream":
            sender.add("streams", name, everything | (stream or {}))
        if kind in SHOVELS:
            sources = {"buffer": everything["bind"], "stream": {"stream": name, "start": "first"}}
            source, target = sources.get(kind, {"queue": name}), {"exchange": name}
            dialler.add("shovels", name, settings | {"from": source | at(sender), "to": target | at(receiver)})
        else:
            shared = {"queue" if kind == "jobs" else "exchange": name}
            dialler.add(
                "federation",
                name,
                settings | at(sender) | at(receiver) | shared | {"direction": "push" if self.is_pushed else "pull"},
            )

    def publish(self, size=0, has_id=False, key="home", at=None):
        """Returns its name. The body has `size` bytes that do not compress, or else little more than the name."""
        name = f"{self.name}{len(self.messages)}"
        body = f"{name} ".encode()
        body += self._chance.randbytes(max(size - len(body), 0))
        self.messages[name] = Message(
            self.name, key.encode(), body, id=name.encode() if has_id else b"", persistent=True
        )
        self.publish_again(name, at)
        return name

    def publish_again(self, name, at=None):
        (at or self.sender).publish(name, replace(self.messages[name]))

    def consumed(self, at=None):
        notes = (at or self.receiver).notes
        return [note for note in notes if isinstance(note, Consumed) and note.queue == self.name]

    def published(self, at=None):
        """The names that the sender's store still knows of."""
        notes = (at or self.sender).notes
        return {note.name for note in notes if isinstance(note, Published) and note.name in self.messages}

    def check_order(self, names):
        ranks = {name: rank for rank, name in enumerate(self.messages)}
        for before, after in pairwise(names):
            check(ranks[before] < ranks[after], "order", f"{after} came after {before}")
