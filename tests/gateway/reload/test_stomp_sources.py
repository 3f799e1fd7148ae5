"""What a plan says of a link from a STOMP broker."""

from tests.gateway.reload.test_risks import HEAD, planned
from tests.support.ports import free_port


def test_a_plan_tells_of_the_subscription_that_a_link_leaves_behind(make_site):
    routes = HEAD + f"remotes: {{far: 'stomp://127.0.0.1:{free_port()}'}}\n"
    link = "shovels: {news: {from: {remote: far, destination: %s, destination_type: %s}, to: {queue: q}}}"
    site = make_site(routes + link % ("a", "topic"))
    ran = planned(site, routes + link % ("a", "queue"))
    assert "from.destination_type: topic -> queue" in ran.stdout and "may go on collecting" in ran.stderr
    ran = planned(site, routes + link % ("b", "topic"))
    assert "from.destination: a -> b" in ran.stdout and "may go on collecting" in ran.stderr
    assert "may go on collecting" in planned(site, routes).stderr
