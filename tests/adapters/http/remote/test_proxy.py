"""A webhook behind nginx with its default settings."""

import contextlib
import os
import random
import re

import pytest

from adapters.http.errors import Failure
from adapters.http.header_names import NAMES, PREFIX, from_lines, to_lines
from tests.adapters.http.remote.test_webhook import reasons, routes, url_of
from tests.gateway.links.pairs import link_of
from tests.support import amqp
from tests.support.install import UnavailableError
from tests.support.nginx import Nginx

TRACE = "\n".join(f"  at grüße.Orders.pay(Orders.java:{n}) 100% " for n in range(330))


@pytest.fixture
def make_nginx(tmp_path):
    def make(port):
        try:
            nginx = Nginx(tmp_path, f"location / {{proxy_pass http://127.0.0.1:{port};}}")
        except UnavailableError as error:
            (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(str(error))
        return cleanup.enter_context(contextlib.closing(nginx)).start()

    with contextlib.ExitStack() as cleanup:
        yield make


@pytest.mark.slow
def test_an_endpoint_gets_every_header_under_a_plain_name(make_site, make_webhook, make_nginx):
    webhook = make_webhook()
    site = make_site(routes(url_of(make_nginx(webhook.port()))))
    amqp.publish(site, "out", [b"0"], headers={"orderId": "1", "a_b": "2", "a.b": "3", "shop": "4"})
    link_of(site, moved=1)
    [call] = webhook.calls
    assert [call.header(f"X-Header-{name}") for name in ("orderId", "a-b", "a-b-2", "shop")] == list("1234")
    assert call.header("Header-Names") == "orderid=orderId, a-b=a_b, a-b-2=a.b"


@pytest.mark.slow
def test_another_site_gets_the_same_headers_and_what_cannot_pass_is_parked(make_site, make_nginx):
    other = make_site("queues: {in: }")
    site = make_site(routes(url_of(make_nginx(other.port("http")), "/v1/queues/in")))
    headers = {"orderId": "1", "orderid": "2", "a_b": "3", "a.b": "", "a-b": "5", "é %=,+": "6", "x-trace": TRACE}
    amqp.publish(site, "out", [b"long headers"], headers={"x-trace": "x" * 40_000})
    amqp.publish(site, "out", [bytes(1_100_000)])
    amqp.publish(site, "out", [b"0"], headers=headers)
    amqp.publish(site, "out", [b"1"])
    link_of(site, moved=2, parked=2, backlog=0)
    assert amqp.take(other, "in", 2)[0].headers == headers
    (_, long), (_, large) = reasons(site, 2)
    assert re.search(r"HTTP 400 .*headers take 40\d\d\d bytes", long) and "HTTP 413" in large


def test_any_headers_come_back_from_lines_that_a_proxy_passes():
    chance = random.Random(1)

    def word(letters, longest):
        return "".join(chance.choices(letters, k=chance.randrange(1, longest)))

    for _ in range(300):
        headers = {word(["a", "A", "-", "_", "2", "İ", "%41", "-part-1", ","], 4): word("xé%", 9) for _ in range(12)}
        headers[chance.choice(list(headers))] = "x" * 7_801 + word(" %é\n", 3000)
        headers |= {f"Many{n}": "" for n in range(chance.choice([0, 500]))}
        lines = to_lines(headers)
        assert all(
            re.fullmatch("[A-Za-z0-9-]+", name) and len(f"{name}: {value}".encode()) < 8190 for name, value in lines
        )
        own = [(name.removeprefix(PREFIX), value.strip()) for name, value in lines if name != NAMES]
        assert from_lines(own, [value for name, value in lines if name == NAMES]) == headers


def test_a_value_with_a_part_missing_is_refused():
    with pytest.raises(Failure):
        from_lines([("a-part-1", "x")], ["a-part-1+a-part-2=a"])
