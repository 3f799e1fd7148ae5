"""`run --watch` applies a file when it is saved or swapped."""

import pytest

from tests.support import amqp
from tests.support.wait import wait_until

MAIN = """\
listen: {{amqp: "${{AMQP_PORT}}", http: "${{HTTP_PORT}}"}}
users:
  admin: {{password: "${{file:password}}", role: admin}}
include: routes.d/*.yaml
queues: {{{}: }}
"""


@pytest.fixture
def site(make_site):
    site = make_site(MAIN.format("first"), start=False, auth=("admin", "one"))
    site.flags = ["--watch"]
    (site.folder / "routes.d").mkdir()
    (site.folder / "password").write_text("one\n")
    return site


def wait_for_queue(site, name):
    wait_until(lambda: amqp.depth(site, name) == 0, show=site.log)


def test_the_file_its_includes_and_its_secrets_are_watched(site):
    site.start()
    site.rewrite("queues: [")
    wait_until(lambda: site.http("GET", "/v1/routes").json()["errors"])
    site.rewrite(MAIN.format("saved"))
    wait_for_queue(site, "saved")
    (site.folder / "routes.d" / "new.yaml").write_text("queues: {included: }")
    wait_for_queue(site, "included")
    (site.folder / "password").write_text("two\n")
    wait_until(lambda: site.http("GET", "/v1/routes").status == 401)
    assert site.http("GET", "/v1/routes", auth=("admin", "two")).json()["errors"] == []
    assert site.log().count("the route file is refused") == 1


def test_a_swap_of_links_as_kubernetes_does_it_is_seen(site):
    def publish_version(name):
        (site.folder / f"..{name}").mkdir()
        (site.folder / f"..{name}" / "routes.yaml").write_text(MAIN.format(name))
        (site.folder / "..data_tmp").symlink_to(f"..{name}")
        (site.folder / "..data_tmp").rename(site.folder / "..data")

    publish_version("v1")
    site.file.unlink()
    site.file.symlink_to("..data/routes.yaml")
    site.start()
    for version in ("v2", "v3"):
        publish_version(version)
        wait_for_queue(site, version)
