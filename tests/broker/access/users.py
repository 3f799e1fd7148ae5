"""Users with each kind of grant, at a site in the test's own process."""

import contextlib

from broker.model.errors import Refused
from broker.model.identity import Grants, Identity
from broker.model.settings import ExchangeSettings, ExchangeType
from tests.broker.rig import Rig

TOPICS = "amq.topic"
GRANTS = {
    "nobody": Grants(),
    "wide": Grants(("*",), ("*",), ("*",)),
    "writer": Grants(write=("events", "fan", "jobs", "amq.default")),
    "reader": Grants(read=("events", "fan", "jobs")),
    "narrow": Grants(write=("events", "fan"), read=("events", "fan"), publish=(b"up.#",), subscribe=(b"down.#",)),
    "device": Grants(publish=(b"own.{user}.#",), subscribe=(b"own.{user}.#",)),
    "fleet": Grants(publish=(b"fleet.{client}.#",), subscribe=(b"fleet.{client}.#",)),
    "maker": Grants(("{user}.*",), ("{user}.*", "events"), ("{user}.*",), publish=(b"up.#",)),
    "asker": Grants(publish=(b"rpc.#",), subscribe=(b"replies.{user}.#", b"news.#")),
    "responder": Grants(subscribe=(b"rpc.#",)),
    "worker": Grants(write=("jobs", "mortal"), read=("*",), publish=(b"up.#",)),
}


def user(name, **more):
    """One that `GRANTS` does not list has every right, but is no operator."""
    grants = (GRANTS[name],) if name in GRANTS else None
    return Identity(name, **{"sites": (name,), "may_monitor": False, "grants": grants} | more)


class Site(Rig):
    def client(self, name, client="", **more):
        return self.broker.connect(user(name, **more), "/", client)

    def link(self, name, **more):
        return self.broker.connect_link(user(name, **more), "/", name)


@contextlib.asynccontextmanager
async def site():
    async with Site(None) as rig:
        for name, kind in (("events", "topic"), ("closed", "topic"), ("fan", "fanout")):
            rig.session.declare_exchange(name, ExchangeSettings(ExchangeType(kind)))
        rig.declare("jobs")
        rig.declare("payroll")
        rig.declare("mortal", dead_letter_exchange=TOPICS)
        yield rig


def listen(session, pattern):
    """The list to which each message that is heard is added."""
    heard = []
    session.subscribe_live(TOPICS, pattern, lambda message: not heard.append(message))
    return heard


def refusal(act, *arguments):
    """Why it was refused, or "" if it was not."""
    try:
        act(*arguments)
    except Refused as refused:
        return refused.text
    return ""
