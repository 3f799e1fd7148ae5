"""Two real sites joined by a shovel over a line that can be broken."""

from dataclasses import dataclass

from tests.support import amqp, faults
from tests.support.line import FROM_TARGET, TO_TARGET, Line
from tests.support.site import Site
from tests.support.wait import wait_until

QUICK_RETRY = "retry: {first: 20ms, max: 200ms}"


def remote(name, port, heartbeat="5s", timeout="30s"):
    return f'remotes:\n  {name}: {{url: "crossdock://127.0.0.1:{port}", heartbeat: {heartbeat}, timeout: {timeout}}}\n'


def link_of(site, name="move", **wanted):
    """Waits until the link's status has these values, and returns it. A function is a test of its value."""

    def matches():
        link = site.links()[name]
        fits = (value(link[key]) if callable(value) else link[key] == value for key, value in wanted.items())
        return all(fits) and link

    return wait_until(matches, 40, f"link {name} to have {wanted}", show=site.links)


def saying(words):
    return lambda error: words in (error or "")


@dataclass
class Pair:
    """The link `move` carries messages from `a` to `b`. `owner` is the one that names it and dials."""

    a: Site
    b: Site
    owner: Site
    line: Line
    toward_b: str
    toward_a: str

    def link(self, **wanted):
        return link_of(self.owner, **wanted)

    def send(self, bodies, **options):
        amqp.publish(self.a, "out", bodies, **options)

    def round_trip(self):
        """Returns once each site has handled all that the other had sent. It needs no commit at either."""
        found = self.owner.http("GET", "/v1/trace/none").json()
        assert [site["state"] for site in found["sites"]] == ["answered", "answered"]

    def expect(self, bodies, queue="in"):
        """These come next, and nothing else before a marker that is sent after them."""
        got = amqp.take(self.b, queue, len(bodies)) if bodies else []
        assert amqp.bodies_of(got) == bodies
        self.send([b"end"])
        assert amqp.bodies_of(amqp.take(self.b, queue, 1)) == [b"end"]
        return got


def make_pair(make_site, make_line, pushed, source, destination, settings, a, b, start, timing):
    options = {"launcher": faults.LAUNCHER, "start": False}
    site_a, site_b = make_site(f"site: a\n{a}\n", **options), make_site(f"site: b\n{b}\n", **options)
    owner, other, name = (site_a, site_b, "b") if pushed else (site_b, site_a, "a")
    line = make_line(other.port("http"))
    if pushed:
        destination += ", remote: b"
    else:
        source += ", remote: a"
    shovel = ", ".join(filter(None, [f"from: {{{source}}}", f"to: {{{destination}}}", QUICK_RETRY, settings]))
    owner.rewrite(owner.file.read_text() + remote(name, line.port, **timing) + f"shovels:\n  move: {{{shovel}}}\n")
    directions = (TO_TARGET, FROM_TARGET) if pushed else (FROM_TARGET, TO_TARGET)
    pair = Pair(site_a, site_b, owner, line, *directions)
    if start:
        other.start()
        owner.start()
        pair.link(state=lambda state: state != "starting")
    return pair
