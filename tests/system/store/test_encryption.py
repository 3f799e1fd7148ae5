"""Encryption at rest, as an operator meets it."""

import json
import shutil
import signal
import sqlite3
from contextlib import closing

import pika
import pytest

from broker.store import rows
from tests.support.mqtt import MqttClient, retained_at
from tests.system.store.clients import Client, body_of, drain
from tests.system.store.launcher import trick

KEY, NEW_KEY = "the first key, 0123456789abcdefgh", "the second key, 0123456789abcdefg"
KIB = 1 << 10
SECRETS = {
    name: f"Secret{name.title()}"
    for name in ("site", "queue", "exchange", "key", "body", "header", "value", "id", "topic", "retained", "client")
}


def routes(site="one", **encrypt):
    return f"site: {site}\nstore: {json.dumps({'url': 'store'} | ({'encrypt': encrypt} if encrypt else {}))}\n"


def files_of(site):
    return {path.name: path.read_bytes() for path in (site.folder / "store").iterdir()}


def found_in(site, needles):
    files = files_of(site).values()
    return [needle for needle in needles if any(needle in data for data in files)]


def database_of(site):
    return closing(sqlite3.connect(site.folder / "store" / "store.db", isolation_level=None))


def store_secrets(site):
    with Client(site) as client:
        channel = client.channel
        channel.confirm_delivery()
        channel.exchange_declare(SECRETS["exchange"], durable=True)
        channel.queue_declare(SECRETS["queue"], durable=True)
        channel.queue_bind(SECRETS["queue"], SECRETS["exchange"], SECRETS["key"])
        headers = {SECRETS["header"]: SECRETS["value"]}
        properties = pika.BasicProperties(delivery_mode=2, message_id=SECRETS["id"], headers=headers)
        channel.basic_publish(SECRETS["exchange"], SECRETS["key"], SECRETS["body"], properties)
    with MqttClient(site.port("mqtt"), SECRETS["client"], clean=False) as device:
        device.subscribe(SECRETS["topic"] + "/#")
        device.publish(SECRETS["topic"], SECRETS["retained"], retain=True)


@pytest.mark.parametrize("cipher", [None, "aes-256-gcm", "chacha20-poly1305"])
def test_the_files_show_what_is_stored_only_if_they_are_plain(make_site, cipher):
    site = make_site(routes(SECRETS["site"], **({"key": KEY, "cipher": cipher} if cipher else {})))
    needles = [secret.encode() for secret in SECRETS.values()]
    store_secrets(site)
    site.kill()
    assert files_of(site)["store.db-wal"]
    assert found_in(site, [*needles, KEY.encode()]) == ([] if cipher else needles)
    with Client(site.start()) as client:
        _, properties, body = client.channel.basic_get(SECRETS["queue"])
    assert (body.decode(), properties.headers) == (SECRETS["body"], {SECRETS["header"]: SECRETS["value"]})
    assert list(retained_at(site, "#").values()) == [SECRETS["retained"].encode()]
    site.stop()
    assert found_in(site, needles) == ([] if cipher else needles)


def crashed_with_a_backlog(site, count):
    """Its files also hold messages that are long gone, and a log."""
    with Client(site) as client:
        for queue in ("q", "gone"):
            client.channel.queue_declare(queue, durable=True)
        for number in range(count):
            client.publish(body_of(number, 100 * KIB))
        client.fill(range(1000, 1010), 50 * KIB, "gone")
        client.channel.queue_delete("gone")
    site.kill()
    return site


def traces_in(site):
    """Pieces of the first blocks in the files now, whatever their encryption."""
    copy = shutil.copytree(site.folder / "store", site.folder / "copy")
    with closing(sqlite3.connect(copy / "store.db")) as database:
        blocks = database.execute("SELECT data FROM rows WHERE id >= ? LIMIT 5", (rows.BLOCK,)).fetchall()
    shutil.rmtree(copy)
    return [data[100:124] for (data,) in blocks]


@pytest.fixture(scope="module")
def samples(make_module_site):
    """Stores with 100 messages, by their key."""
    options = {None: routes(), KEY: routes(key=KEY)}
    return {key: crashed_with_a_backlog(make_module_site(text), 100).folder / "store" for key, text in options.items()}


def site_on(sample, make_site, text, **options):
    site = make_site(text, start=False, **options)
    shutil.copytree(sample, site.folder / "store")
    return site


def refusal(site, text):
    offset = site.log_size()
    site.rewrite(text)
    site.spawn()
    assert site.wait_for_exit() == 1
    (line,) = site.log(offset).splitlines()
    assert "damaged" not in line
    return line


@pytest.mark.parametrize("old_key", [None, KEY], ids=["turning on", "rotating"])
def test_a_new_key_leaves_nothing_old_however_often_the_change_is_killed(samples, make_site, old_key):
    text = routes(key=NEW_KEY, old_keys=["an even older key, 0123456789abcd", KEY])
    site = site_on(samples[old_key], make_site, text, **trick(""))
    traces = traces_in(site) + ([] if old_key else [body_of(1005, 18)])
    assert found_in(site, traces) == traces
    for moment in ("while copying", "before the swap", "after the swap"):
        site.env["TRICK"] = f"die {moment}"
        site.spawn()
        assert site.wait_for_exit() == -signal.SIGKILL
        assert bool(files_of(site).get("rewritten.db")) == (moment != "after the swap")
    assert "current key" not in site.log()
    site.env["TRICK"] = ""
    site.start()
    assert "all of the store is encrypted with the current key (aes-256-gcm); `old_keys` can be removed" in site.log()
    assert found_in(site, traces) == []
    site.kill()
    assert "neither `store.encrypt.key` nor" in refusal(site, routes(key=KEY))
    site.rewrite(routes(key=NEW_KEY))
    assert drain(site.start()) == list(range(100))


def test_a_change_that_was_killed_can_be_given_up(samples, make_site):
    site = site_on(samples[KEY], make_site, routes(key=KEY, cipher="none"), **trick("die before the swap"))
    site.spawn()
    assert site.wait_for_exit() == -signal.SIGKILL
    assert found_in(site, [body_of(5, 18)])
    site.env["TRICK"] = ""
    site.rewrite(routes(key=KEY))
    assert drain(site.start()) == list(range(100))
    assert not found_in(site, [body_of(5, 18)])


def test_encryption_can_be_turned_off(samples, make_site):
    site = site_on(samples[KEY], make_site, routes(key=KEY, cipher="none")).start()
    site.stop()
    assert "the store is not encrypted" in site.log()
    site.rewrite(routes())
    assert drain(site.start()) == list(range(100))


def test_a_wrong_or_missing_key_is_refused_and_changes_nothing(samples, make_site):
    site = site_on(samples[KEY], make_site, routes(key=KEY)).start()
    site.stop()
    before = files_of(site)
    assert "the route file has no key for it" in refusal(site, routes())
    assert "neither `store.encrypt.key` nor" in refusal(site, routes(key=NEW_KEY, old_keys=[KEY + " "]))
    assert "belongs to the site 'one'" in refusal(site, routes("two", key=NEW_KEY, old_keys=[KEY]))
    assert files_of(site) | {"lock": b""} == before | {"lock": b""}


def test_tampering_is_reported_as_damage(samples, make_site):
    site = site_on(samples[KEY], make_site, routes(key=KEY))
    with database_of(site) as database:
        row, data = database.execute("SELECT id, data FROM rows WHERE id >= ?", (rows.BLOCK,)).fetchall()[0]
        forged = rows.seal(row, data[9:500] + bytes([data[500] ^ 1]) + data[501:], rows.ENCRYPTED)
        database.execute("UPDATE rows SET data = ? WHERE id = ?", (forged, row))
    assert drain(site.start()) == list(range(1, 100))
    assert "damaged block in the store held 1 messages" in site.log()


def test_the_files_are_private_even_after_a_careless_copy(samples, make_site):
    assert {path.stat().st_mode & 0o777 for path in (samples[None], *samples[None].iterdir())} == {0o700, 0o600}
    site = site_on(samples[None], make_site, routes())
    for path in (site.folder / "store").iterdir():
        path.chmod(0o666)
    assert drain(site.start()) == list(range(100))
    assert {path.stat().st_mode & 0o777 for path in (site.folder / "store").iterdir()} == {0o600}
