"""A file that cannot be applied whole changes nothing, and says why wherever the operator looks."""

import signal
import socket

import pytest

from tests.gateway.reload.operating import command, edit, refused, reload
from tests.support import amqp
from tests.support.ports import free_port
from tests.support.wait import wait_until

ROUTES = """\
site: strict
listen: {amqp: "${AMQP_PORT}", http: "${HTTP_PORT}"}
users:
  admin: {password: "s3cret", role: admin}
streams:
  log:
queues:
  orders:
    bind: {key: orders}
"""
MORE = ROUTES + "  newcomer:\n"


@pytest.fixture(scope="module")
def strict(make_module_site):
    return make_module_site(ROUTES, auth=("admin", "s3cret"))


@pytest.fixture(autouse=True)
def _the_old_routes_go_on(strict):
    yield
    amqp.publish(strict, "orders", [b"still routed"], "amq.topic")
    assert amqp.bodies_of(amqp.take(strict, "orders", 1)) == [b"still routed"]
    assert amqp.depth(strict, "newcomer") is None
    assert reload(strict, ROUTES) == set()
    assert strict.http("GET", "/v1/routes").json()["errors"] == []


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (MORE + '  late: {bind: {key: "ord', "routes.yaml:11:"),
        (MORE + "  late: {max_lenght: 5}\n", "routes.yaml:11:10"),
    ],
    ids=["cut off", "misspelt"],
)
def test_f1_the_line_is_named_at_a_start_and_at_a_reload(strict, make_site, text, place):
    fresh = make_site(text, start=False)
    fresh.spawn()
    assert fresh.wait_for_exit() == 1
    assert place in fresh.log()

    offset = strict.log_size()
    strict.rewrite(text)
    strict.signal(signal.SIGHUP)
    wait_until(lambda: "the route file is refused" in strict.log(offset))
    assert place in strict.log(offset)
    for name in ("reload", "plan", "status"):
        result = command(strict, name)
        assert result.exit_code != 0
        assert place in result.output, name


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("site: strict", "site: other", "`site` changes (name: strict -> other), which needs a restart"),
        ("site: strict", "site: strict\nstore: elsewhere", "`store` changes (url: data/strict -> elsewhere)"),
        ('users:\n  admin: {password: "s3cret", role: admin}\n', "", "would open the site to anyone"),
        ("streams:\n  log:\nqueues:\n", "queues:\n  log:\n", "a stream has that name"),
        (
            "listen: {",
            'listen: {mqtt: {address: "${MQTT_PORT}", tls: {cert: routes.yaml, key: routes.yaml}}, ',
            "cannot use TLS",
        ),
    ],
)
def test_what_a_reload_cannot_do_is_refused_by_name(strict, old, new, cause):
    assert old in MORE
    assert cause in refused(strict, MORE.replace(old, new.replace("${MQTT_PORT}", "1")))


def test_a_missing_file_is_refused(strict):
    strict.file.unlink()
    assert "does not exist" in refused(strict)


def test_a_taken_port_leaves_no_other_new_port_open(strict):
    free = free_port()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        strict.rewrite(MORE)
        edit(strict, "listen: {", f"listen: {{mqtt: {free}, nats: {taken.getsockname()[1]}, ")
        assert "the port is already in use" in refused(strict)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", free))


def test_a_clients_exclusive_queue_is_not_taken_over(strict):
    with amqp.channel(strict) as channel:
        channel.queue_declare("mine", exclusive=True)
        assert "queue 'mine' in vhost '/': a client has a queue of that name" in refused(strict, MORE + "  mine:\n")
