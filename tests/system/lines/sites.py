"""Two real sites with any number of links over one line, and what an operator does to their stores."""

import contextlib
import shutil
from typing import NamedTuple

from tests.gateway.links.pairs import QUICK_RETRY, link_of
from tests.support import amqp
from tests.support.line import FROM_TARGET, TO_TARGET
from tests.support.wait import wait_until
from tests.system.federation.mesh import is_routed

KBIT = 125  # a kilobit a second, in bytes
KINDS = ("buffer", "queue", "stream", "federation")


class Link(NamedTuple):
    """Carries what is published on the topic `NAME/#` at site a to the queue `into` at b, or with `back` from b to a.

    `kind` is what a shovel reads, or `federation`. A `mirror` is a shovel that publishes on the same topic there.
    """

    kind: str = "queue"
    settings: str = ""
    name: str = "move"
    into: str = "in"
    back: bool = False


class Sites:
    """Site a dials if `pushed`, and else b. `remote` holds settings of the dialler's remote, and `line` the line's."""

    def __init__(self, make_site, make_line, pushed, *links, remote="", a="", a_options=None, start=True, **line):
        self.pushed, self.links, self.remote = pushed, {link.name: link for link in links}, remote
        self._own = {"a": a, "b": ""}
        self.a, self.b = make_site(start=False, **(a_options or {})), make_site(start=False)
        self.dialler, self.hub = (self.a, self.b) if pushed else (self.b, self.a)
        self.toward_b, self.toward_a = (TO_TARGET, FROM_TARGET) if pushed else (FROM_TARGET, TO_TARGET)
        self.line = make_line(self.hub.port("http"), **line)
        self.hub.rewrite(self._declarations("b" if pushed else "a"))
        self.dialler.rewrite(self.diallers_routes(self.line))
        if start:
            self.start()

    def diallers_routes(self, line):
        near, far = "ab" if self.pushed else "ba"
        entries = {"shovels": [], "federation": []}
        for link in self.links.values():
            is_pushed, pattern = self.pushed != link.back, f'topic: "{link.name}/#"'
            if link.kind == "federation":
                section, ends = "federation", f"remote: {far}, {pattern}, direction: {'push' if is_pushed else 'pull'}"
            else:
                readers = {"queue": f"queue: {link.name}", "stream": f"stream: {link.name}, start: first"}
                source = _listed(readers.get(link.kind, pattern), "" if is_pushed else f"remote: {far}")
                target = 'topic: "{key}"' if link.kind == "mirror" else f"queue: {link.into}"
                target = _listed(target, f"remote: {far}" if is_pushed else "")
                section, ends = "shovels", f"from: {{{source}}}, to: {{{target}}}"
            entries[section].append(f"{link.name}: {{{_listed(ends, QUICK_RETRY, link.settings)}}}")
        remote = _listed(f'url: "crossdock://127.0.0.1:{line.port}"', self.remote)
        return self._declarations(near) + _sections({"remotes": [f"{far}: {{{remote}}}"], **entries})

    def _declarations(self, name):
        entries = {"queues": [], "streams": []}
        for link in self.links.values():
            bound = f'{{bind: {{topic: "{link.name}/#"}}}}'
            if (name == "a") == link.back:
                entries["queues"].append(f"{link.into}: {bound if link.kind == 'federation' else '{}'}")
            elif link.kind in ("queue", "stream"):
                entries[f"{link.kind}s"].append(f"{link.name}: {bound}")
        return f"site: {name}\n{self._own[name]}\n{_sections(entries)}"

    def start(self):
        """Returns once every link takes what is published."""
        self.hub.start()
        self.dialler.start()
        for link in self.links.values():
            self.link(link.name, state="running")
            if link.kind == "federation":
                wait_until(lambda link=link: is_routed(self.a, f"{link.name}/x"), 40, "the binding to cross")
                amqp.take(self.b, link.into, 1)

    def link(self, name="move", **wanted):
        return link_of(self.dialler, name, **wanted)

    def send(self, bodies, name="move", **options):
        amqp.publish(self.b if self.links[name].back else self.a, f"{name}.x", bodies, "amq.topic", **options)

    def deliver(self, bodies, **options):
        """Returns once these wait in the queue `in`, and the sender has let go of them."""
        with gauge(self.b) as depth:
            wanted = depth() + len(bodies)
            self.send(bodies, **options)
            wait_until(lambda: depth() >= wanted, 40, f"{wanted} messages to wait at b", show=depth)
        self.link(backlog=0)
        if not self.pushed:
            wait_until(lambda: self.seen_by_hub()["backlog_to"] == 0, 40, show=self.seen_by_hub)

    def expect(self, bodies):
        """These come next, and nothing else before a marker that is sent after them."""
        if bodies:
            self._take(bodies)
        self.send([b"end"])
        self._take([b"end"])

    def _take(self, bodies):
        for place, (got, due) in enumerate(zip(amqp.take(self.b, "in", len(bodies)), bodies, strict=True)):
            assert got.body == due, f"message {place} of {len(bodies)} is {got.body[:8]}, not {due[:8]}"

    def crossed(self):
        """The bytes that the line has passed to b."""
        return self.line.bytes[self.toward_b]

    def seen_by_hub(self):
        [dialler] = self.hub.http("GET", "/v1/sites").json()
        return dialler


def _listed(*entries):
    return ", ".join(filter(None, entries))


def _sections(entries):
    return "".join(f"{name}: {{{_listed(*dict.fromkeys(lines))}}}\n" for name, lines in entries.items() if lines)


@contextlib.contextmanager
def gauge(site, queue="in"):
    """A function that gives the queue's depth, and is cheap enough to poll."""
    with amqp.channel(site) as channel:
        yield lambda: channel.queue_declare(queue, passive=True).method.message_count


def problems(site, *codes):
    """Those with these codes, or all."""
    found = site.http("GET", "/v1/status").json()["problems"]
    return [problem for problem in found if not codes or problem["code"] in codes]


def error_at(site, code):
    """Waits until the site has one problem with this code, which must be an error, and returns it."""
    [problem] = wait_until(lambda: problems(site, code), 30, f"the problem {code}", show=lambda: problems(site))
    assert problem["severity"] == "error", problem
    return problem


def wait_for_tries(line, count=3):
    """Returns once the site behind the line has dialled so many more times."""
    wanted = line.connections + count
    wait_until(lambda: line.connections >= wanted, 40, f"{count} more tries to connect")


def back_up(site, name="backup"):
    """Stops the site for a copy of its store's folder, and returns that."""
    site.stop()
    backup = shutil.copytree(site.folder / "data", site.folder / name)
    site.start()
    return backup


def restore(site, backup):
    """Kills the site and puts the backup in place of its store. It is not started."""
    site.kill()
    site.wipe()
    shutil.copytree(backup, site.folder / "data")
