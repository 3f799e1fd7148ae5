"""A site with a link from or to each kit, each over a line of its own."""

import contextlib
import secrets

import pika
import yaml

from tests.adapters.link.kit import Letter
from tests.gateway.links.pairs import link_of
from tests.support import amqp
from tests.support.line import FROM_TARGET, TO_TARGET
from tests.support.wait import wait_until

PATIENCE = 60


def new_name():
    return "t" + secrets.token_hex(5)


class Here:
    """The site's own end, in a kit's terms."""

    name = "here"
    is_lossless = carries_ids = drops_repeats = redelivers_in_order = True

    def __init__(self, site):
        self._site = site

    def put(self, name, letters, word="ok"):
        with amqp.channel(self._site) as channel:
            channel.tx_select()
            for letter in letters:
                properties = pika.BasicProperties(
                    letter.content_type, headers=letter.headers or None, delivery_mode=2, message_id=letter.id
                )
                channel.basic_publish("amq.topic", f"{name}.{word}", letter.body, properties)
            channel.tx_commit()

    def take(self, name, count=0):
        count = count or amqp.depth(self._site, name)
        messages = amqp.take(self._site, name, count) if count else []
        return [Letter(m.body, m.properties.message_id, m.headers, m.properties.content_type) for m in messages]


class Leg:
    """One link, with all that was sent into it and all that came out."""

    def __init__(self, site, source, destination):
        self.site, self.source, self.destination = site, source, destination
        self.from_name = new_name()
        # A key starts with the name of its source, unless a template gives it another.
        self.to_name = self.from_name if isinstance(source, Here) else new_name()
        self.name = f"{source.name}-to-{destination.name}"
        self.is_inbound = isinstance(destination, Here)
        self.kit = source if self.is_inbound else destination
        self.is_lossless = source.is_lossless and destination.is_lossless
        self.lines, self.remotes = [], []  # the destination's come first
        self.sent, self.got = [], []
        self._made = 0

    @property
    def line(self):
        return self.lines[0]

    @property
    def onward(self):
        """The direction in which messages travel on its line."""
        return FROM_TARGET if self.is_inbound else TO_TARGET

    @property
    def back(self):
        return TO_TARGET if self.is_inbound else FROM_TARGET

    def link(self, **wanted):
        return link_of(self.site, self.name, **wanted)

    def letters(self, count, size=0):
        numbers = range(self._made, self._made + count)
        self._made += count
        return [Letter((b"%d " % number).ljust(size, b"."), f"{self.from_name}-{number}") for number in numbers]

    def send(self, count, size=0):
        self.send_these(self.letters(count, size))

    def send_these(self, letters):
        self.sent += letters
        self.source.put(self.from_name, letters)

    def collect(self):
        self.got += self.destination.take(self.to_name)
        return self.got

    def strand(self, count):
        """Send messages that get across while their acknowledgements do not."""
        before = len(self.collect())
        self.line.hold(self.back)
        self.send(count)
        # A source that must ask for each batch cannot do so now, and then they are stranded at the remote.
        with contextlib.suppress(AssertionError):
            wait_until(lambda: len(self.collect()) > before, 2)

    def expect_all(self):
        """Each message once and in order, as when nothing goes wrong."""
        self._wait_for(self.sent)
        self._wait_for_marker()
        assert _labels(self.got) == _labels(self.sent), self.name
        assert [letter.body for letter in self.got] == [letter.body for letter in self.sent], self.name

    def expect_promise(self, in_order=True, parked=0):
        """What the two ends promise after a fault."""
        self.link(state="running")
        if self.is_lossless:
            self._wait_for(self.sent)
        self._wait_for_marker()
        sent, got = _labels(self.sent), _labels(self.got)
        firsts = list(dict.fromkeys(got))
        assert set(got) <= set(sent), self.name
        if in_order and self.source.redelivers_in_order:
            assert firsts == list(filter(set(firsts).__contains__, sent)), self.name
        if self.source.carries_ids and self.destination.drops_repeats:
            assert got == firsts, f"{self.name} repeated a message"
        if self.source.carries_ids and self.destination.carries_ids:
            assert len({(letter.body, letter.id) for letter in self.got}) == len(firsts), f"{self.name} changed an id"
        self.link(backlog=0, parked=parked)

    def _wait_for_marker(self):
        """It follows whatever repeats there are."""
        self.send(1)
        self._wait_for(self.sent[-1:])

    def _wait_for(self, letters):
        def missing():
            return sorted(set(_labels(letters)) - set(_labels(self.collect())))

        def show():
            return f"missing: {missing()[:20]}\n{self.site.links()[self.name]}"

        wait_until(lambda: not missing(), PATIENCE, f"the messages of {self.name}", show=show)


def _labels(letters):
    return [letter.body[:12] for letter in letters]


class Rig:
    def __init__(self, make_site, make_line, sections):
        self.site = make_site("", ("amqp", "http"), start=False)
        self.here = Here(self.site)
        self.legs = []
        # Remotes name sessions and consumers after the site, so each has a name of its own.
        self.routes = {"site": new_name(), "remotes": {}, "queues": {}, "shovels": {}, **sections}
        self._make_line = make_line

    def inbound(self, kits, **options):
        return [self.add(kit, self.here, **options) for kit in kits if kit.is_source]

    def outbound(self, kits, **options):
        return [self.add(self.here, kit, **options) for kit in kits if kit.is_destination]

    def both_ways(self, kits, **options):
        return self.inbound(kits, **options) + self.outbound(kits, **options)

    def add(
        self,
        source,
        destination,
        *,
        shovel=None,
        remote=None,
        queue=None,
        urls=1,
        password=None,
        refusing=False,
        suffix="",
    ):
        """None where `refusing` is asked of a kit that cannot refuse."""
        leg = Leg(self.site, source, destination)
        leg.name += suffix
        ends = {}
        for side, kit, name in (("to", destination, leg.to_name), ("from", source, leg.from_name)):
            if kit is self.here:
                self.routes["queues"][name] = {"bind": {"key": f"{name}.#"}} if side == "from" else queue or {}
                ends[side] = {"queue": name}
                continue
            if side == "from":
                keys = kit.source(name)
            elif (keys := self._destination(leg, refusing)) is None:
                return None
            lines = [self._make_line(kit.port) for _ in range(urls)]
            leg.lines += lines
            leg.remotes.append(f"{side}-{name}")
            url = [kit.url(line.port, password) for line in lines]
            self.routes["remotes"][f"{side}-{name}"] = {"url": url, **kit.remote(), **(remote or {})}
            ends[side] = {"remote": f"{side}-{name}", **keys}
        retry = {"first": "20ms", "max": "200ms", "attempts": 3}
        self.routes["shovels"][leg.name] = {**ends, "retry": retry, **(shovel or {})}
        self.legs.append(leg)
        return leg

    def _destination(self, leg, refusing):
        kit = leg.destination
        if leg.source is self.here:
            return (kit.refusing_destination if refusing else kit.destination)(leg.to_name)
        filled = {}
        for key, value in kit.destination(leg.to_name).items():
            separator = "/" if key == "topic" else "."
            filled[key] = str(value).replace("{key}", f"{leg.to_name}{separator}ok")
        return filled

    def start(self, state="running"):
        """Also after `routes` has changed."""
        assert self.legs, "no kit took part"
        self.site.rewrite(yaml.safe_dump(self.routes))
        self.site.start()
        for leg in self.legs:
            leg.link(state=state)
        return self.legs
