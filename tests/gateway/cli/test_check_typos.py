"""What `check` says of a link's queue at another site."""

import pytest

from tests.gateway.cli.commands import crossdock

EDGE = """site: edge
remotes: {hub: "crossdock://h"}
shovels:
  up: {from: {topic: a}, to: {remote: hub, queue: NAME}}
"""


@pytest.mark.parametrize(("name", "is_typo"), [("ordres", True), ("orders", False), ("invoices", False)])
def test_it_warns_of_a_name_that_is_one_typo_from_a_declared_one(folder, name, is_typo):
    folder.write(EDGE.replace("NAME", name), "edge.yaml")
    folder.write("site: hub\nqueues: {orders: }", "hub.yaml")
    ran = crossdock("check", "--strict", "edge.yaml", "hub.yaml")
    warning = "edge.yaml:4:3: warning: site hub declares no queue `ordres`; did you mean `orders`?"
    assert (ran.code, warning in ran.err) == (int(is_typo), is_typo)
