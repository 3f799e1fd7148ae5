"""Many logins at once, and many failures."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from broker.model.errors import Refused
from broker.model.identity import Credentials, Identity
from gateway.auth import pool, throttle
from gateway.auth.authenticator import Authenticator
from gateway.auth.errors import Unavailable
from gateway.routes import loader
from gateway.routes.password_hashes import make_hash
from tests.gateway.auth import clients
from tests.gateway.auth.clients import listen, publish

USERS = f"users: {{ann: {{password: right}}, bob: {{password: right}}, cy: {{password_hash: {make_hash(b'right')}}}}}\n"
QUICK_USERS = "users: {ann: {password: right}, bob: {password: right}}\n"
HERE, ELSEWHERE = "127.0.0.1:1", "127.0.0.2:1"


def authenticator_for(folder, text):
    """No guess is earned back while a test runs."""
    (folder / "routes.yaml").write_text(text)
    return Authenticator(loader.load(folder / "routes.yaml"), throttle.LoginThrottle((10, 3600), (100, 3600)))


async def answer(authenticator, user, password, address=HERE):
    try:
        return (await authenticator.identify(Credentials(user, password.encode(), address))).user
    except Refused as refusal:
        return refusal.text


def test_guessing_is_slowed_and_logged_within_bounds(make_site):
    site, began = make_site(QUICK_USERS + listen()), time.monotonic()
    for number in range(11):
        with pytest.raises(clients.Refused):
            publish(site, "http", "ann", f"guess-{number}")
    assert time.monotonic() - began > 1.9
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda n: site.http("GET", "/v1/links", auth=(f"u{n}", "x")).status, range(80))) == {401}
    publish(site, "mqtt", "bob", "right")
    publish(site, "mqtt", "ann", "right")
    assert 0 < site.log().count("refused the login") <= 10 * (1 + (time.monotonic() - began) // 10)
    assert "guess-" not in site.log()


async def test_a_guesser_stops_only_that_name_from_that_address(tmp_path):
    ask = partial(answer, authenticator_for(tmp_path, QUICK_USERS))
    answers = await asyncio.gather(*(ask("ann", f"guess-{number}") for number in range(50)))
    assert answers.count("wrong user name or password") == 10
    assert "too many failed logins" in await ask("ann", "right")
    assert (await ask("ann", "right", ELSEWHERE), await ask("bob", "right")) == ("ann", "bob")


async def test_trying_many_names_does_not_stop_those_who_came_from_there_before(tmp_path):
    ask = partial(answer, authenticator_for(tmp_path, QUICK_USERS))
    assert await ask("ann", "right") == "ann"
    answers = [await ask(f"user-{number}", "guess") for number in range(150)]
    assert answers.count("wrong user name or password") == 100
    assert await ask("ann", "right") == "ann"


async def test_a_device_with_an_old_password_does_not_slow_its_fleet(tmp_path):
    ask = partial(answer, authenticator_for(tmp_path, QUICK_USERS))
    assert set(await asyncio.gather(*(ask("ann", "old") for _ in range(200)))) == {"wrong user name or password"}
    assert await ask("ann", "right") == "ann"


async def test_guesses_sent_at_once_do_not_all_reach_a_slow_hash(tmp_path):
    ask = partial(answer, authenticator_for(tmp_path, USERS))
    assert set(await asyncio.gather(*(ask("cy", "right") for _ in range(3000)))) == {"cy"}
    answers = await asyncio.gather(*(ask("cy", f"guess-{number}") for number in range(200)))
    assert answers.count("wrong user name or password") == 10


def test_one_ipv6_network_is_one_origin():
    first, second, other = (throttle.origin_of(f"[2001:db8:0:{end}]:1") for end in ("1::1", "1:f::2", "2::1"))
    assert first == second != other


async def test_a_full_pool_sheds_the_crowding_origin_and_takes_origins_in_turn():
    checks, released, order = pool.CheckPool(1, 60, most_waiting=20), threading.Event(), []

    def work(name):
        released.wait(30)
        order.append(name)
        return Identity(name)

    def check(name, origin):
        return asyncio.create_task(checks.check(name.encode(), origin, partial(work, name)))

    tasks = [check(f"storm-{number}", "storm") for number in range(100)] + [check("ann", "home") for _ in range(5)]
    await asyncio.sleep(0)
    released.set()
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert sum(isinstance(outcome, Unavailable) for outcome in outcomes) == 81
    assert outcomes[100:] == [await check("ann", "home")] * 5
    assert (order.index("ann"), len(order)) == (2, 20)
