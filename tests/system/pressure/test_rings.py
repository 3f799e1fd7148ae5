"""Rings of sites whose buffers are all full, and refuse more."""

import pytest

from tests.gateway.links.pairs import QUICK_RETRY, link_of, remote
from tests.support.wait import wait_until
from tests.system.federation.mesh import Mesh, wait_until_wanted
from tests.system.pressure.support import consume

FULL = "window: 2, buffer: {max_length: 5, overflow: reject}"
INBOX = "queues: {inbox: {bind: {topic: 't/#'}}}"


def order(site, link, what):
    assert site.http("POST", f"/v1/links/{link}/{what}").status in (200, 204)


def test_a_ring_of_federated_sites_drains(make_site, make_line):
    mesh = Mesh(make_site, make_line, "ab bc ca", f"exchange: amq.topic, direction: push, {FULL}", INBOX)
    ends = [(mesh.sites[near], far) for near, far in mesh.pairs]
    for site, far in ends:
        wait_until_wanted(site, mesh.sites[far])
    for site, far in ends:
        order(site, far, "pause")
    check_ring(ends)


@pytest.mark.parametrize("pulled", [False, True], ids=["pushed", "pulled"])
def test_a_ring_of_shovels_drains(make_site, pulled):
    sites = [make_site(f"site: {name}", start=False) for name in "abc"]
    source, destination = ("remote: far, ", "") if pulled else ("", "remote: far, ")
    ends = f"from: {{{source}topic: 't/#'}}, to: {{{destination}exchange: amq.topic}}"
    for name, site, far in zip("abc", sites, sites[1:] + sites[:1], strict=True):
        link = f"shovels:\n  ring: {{{ends}, {FULL}, {QUICK_RETRY}}}\n"
        site.rewrite(f"site: {name}\n{INBOX}\n{remote('far', far.port('http'))}{link}")
        site.start()
    for site in sites:
        link_of(site, "ring", state="running")
    for site in sites:
        order(site, "ring", "pause")
    check_ring([(site, "ring") for site in sites])


def check_ring(ends):
    """Each link in turn takes a window's worth toward a full buffer, and publishers take the room that this leaves."""
    offered, taken = {site: [] for site, _ in ends}, {site: [] for site, _ in ends}

    def fill():
        for site, own in offered.items():
            while True:
                own.append(f"{site.folder.name} {len(own)}".encode())
                if site.http("POST", "/v1/topics/t/x", own[-1]).status != 202:
                    break
                taken[site].append(own[-1])

    fill()
    for site, link in ends:
        link_of(site, link, backlog=bool)
        order(site, link, "resume")
        wait_until(lambda s=site, name=link: (seen := s.links()[name])["error"] or not seen["backlog"])
        order(site, link, "pause")
        fill()
    for site, link in ends:
        order(site, link, "resume")
    for site, own in offered.items():  # what its buffer refused has reached its own inbox
        expected = sorted(own + [body for other in taken if other is not site for body in taken[other]])
        assert sorted(consume(site, "inbox", len(expected), timeout=15)) == expected
