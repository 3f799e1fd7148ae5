"""A link's `Transfer` between two ends that the test plays, with a clock that the test moves. No sockets."""

from adapters.link.contract import Delivery, DestinationInfo, EndLocation, SourceInfo
from broker.broker import Broker
from broker.model.clock import Clock
from broker.model.message import Message
from broker.store.memory import MemoryStore
from gateway.links.state import LinkStates, StoredCounters
from gateway.links.transfer import Transfer
from gateway.routes.loader import load

ROUTES = """
remotes: {far: "amqp://127.0.0.1"}
shovels:
  move: {from: {remote: far, queue: q}, to: {remote: far, exchange: x}, dedup: "off", retry: {attempts: 2}}
"""


class Bench:
    """It is both the source and the destination. A message's body is its serial."""

    def __init__(self, folder, steps=()):
        (folder / "routes.yaml").write_text(ROUTES)
        self.routes = load(folder / "routes.yaml", {})
        self.shovel = self.routes.shovels["move"]
        self.steps = steps
        self.seconds = 0
        self.settled, self.in_flight, self.sent_alone, self.messages = [], [], [], []

    async def __aenter__(self):
        clock = Clock()
        began = clock.now()
        clock.now = lambda: began + 1000 * self.seconds
        self.broker = await Broker.open(MemoryStore(), "here", self.routes.limits, ["/"], None, clock=clock)
        self.session = self.broker.connect_site("/")
        self.link_states = LinkStates(self.broker, StoredCounters(self.broker))
        self.broker.start()
        self.open_source()
        return self

    async def __aexit__(self, *_):
        self.transfer.close()
        await self.broker.close()

    def open_source(self):
        self.link_state = self.link_states.open(self.shovel, self.session)
        source_info = SourceInfo(EndLocation("far", "/", None))
        self.transfer = Transfer(self.broker, self.shovel, self.link_state, [], self, source_info, self.steps)

    def arrive(self, serials):
        self.transfer.arrived([Delivery(serial, Message("", b"key", b"%d" % serial)) for serial in serials])

    def connect(self, **facts):
        self.transfer.connect(self, DestinationInfo(EndLocation("far", "/", "x"), **facts))

    def take(self, after=0):
        """Takes all that is in flight, and returns how many that was."""
        self.seconds += after
        taken, self.in_flight = self.in_flight, []
        self.transfer.answered(taken)
        return len(taken)

    def fail(self, error, pushback=None):
        if pushback is not None:
            self.transfer.pushed_back(pushback)
        self.in_flight = []
        self.transfer.disconnect(error)

    def send(self, deliveries):
        self.messages += [delivery.message for delivery in deliveries]
        self.in_flight += [delivery.serial for delivery in deliveries]

    def send_alone(self, deliveries):
        self.sent_alone += [delivery.serial for delivery in deliveries]
        self.send(deliveries)

    def settle(self, serials):
        self.settled += serials

    def _ignore(self, *_):
        pass

    set_credit = report = forget = _ignore
