"""Reaching an AMQP remote: logins, TLS, peers that are something else, and the client library's other users."""

import socket
import ssl
import subprocess
from urllib.parse import quote

import aio_pika
import pytest

from adapters.amqp.methods import Method, decode_arguments, encode_method, method_of
from adapters.amqp.remote.connector import AmqpConnector
from adapters.link.checkpoints import LocalSite
from adapters.link.contract import LinkError
from adapters.link.specs import DestinationSpec, Remote, RemoteUrl
from broker.model.drops import Drops
from tests.adapters.amqp.remote.rig import in_front_of, routes, running, there
from tests.adapters.link.listeners import Marks
from tests.adapters.link.rig import new_name
from tests.gateway.links.pairs import link_of, saying
from tests.support import amqp, faults
from tests.support.amqp import bodies_of, numbered
from tests.support.wait import wait_until

OUT = {"queue": "out"}


def there_and_back(name):
    return {"move": (OUT, there(queue=name)), "back": (there(queue=name), {"queue": "in"})}


def tls_in_front_of(port, folder):
    """Asks for a client certificate. Yields its own port. One certificate serves both sides, and as the authority."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run(["openssl", *request.split(), *names], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    context.load_cert_chain(cert, key)
    context.verify_mode = ssl.CERT_REQUIRED
    return in_front_of(port, context)


def test_amqps(rabbitmq, make_site, tmp_path):
    with tls_in_front_of(rabbitmq.port(), tmp_path) as port:
        url, cert = f"amqps://admin:admin@127.0.0.1:{port}", str(tmp_path / "cert.pem")
        tls = {"ca": cert, "cert": cert, "key": str(tmp_path / "key.pem")}
        others = {"untrusted": url, "nameless": {"url": f"amqps://127.0.0.1:{port}", "tls": tls}}
        shovels = there_and_back(new_name())
        shovels |= {name: ({"queue": name}, {"remote": name, "queue": name}) for name in others}
        site = make_site(routes(url, shovels, {"tls": tls}, remotes=others))
        bodies = [*numbered(100), bytes(1 << 20)]
        amqp.publish(site, "out", bodies)
        assert bodies_of(amqp.take(site, "in", len(bodies))) == bodies
        link_of(site, "untrusted", error=saying("its certificate is not trusted"))
        # A certificate without a user asks for EXTERNAL, which this RabbitMQ lacks.
        link_of(site, "nameless", error=saying("it offers only these ways to log in"))
        site.stop()


def test_a_login_of_any_characters_with_few_rights_in_another_vhost(rabbitmq, make_site):
    name, password = new_name(), "p@ss/%41 :ü?#"
    vhost = f"{name}/ü"
    path = quote(vhost, safe="")
    rabbitmq.api("PUT", f"/api/vhosts/{path}")
    rabbitmq.api("PUT", f"/api/users/{name}", {"password": password, "tags": ""})
    rabbitmq.api("PUT", f"/api/queues/{path}/{name}", {"durable": True})
    url = f"amqp://{name}:{quote(password, safe='')}@127.0.0.1:{rabbitmq.port()}/{path}"
    site = make_site(routes(url, there_and_back(name)))
    amqp.publish(site, "out", [b"waits"])
    link_of(site, error=saying("NOT_ALLOWED"))
    rights = {"configure": "^$", "write": "^$", "read": name}
    rabbitmq.api("PUT", f"/api/permissions/{path}/{name}", rights)
    link_of(site, error=saying("ACCESS_REFUSED - write access"))
    rabbitmq.api("PUT", f"/api/permissions/{path}/{name}", rights | {"write": "amq.default"})
    assert bodies_of(amqp.take(site, "in", 1)) == [b"waits"]
    link_of(site, parked=0)


def test_a_user_who_may_not_ask_about_queues_and_exchanges_can_still_use_them(rabbitmq, make_site):
    name, visible, asked = new_name(), new_name(), []

    def as_if_active(payload):
        """RabbitMQ 4.2.6 checks a passive declare as it does any other."""
        if (method := method_of(payload)) not in (Method.QUEUE_DECLARE, Method.EXCHANGE_DECLARE):
            return payload
        arguments = decode_arguments(method, payload)
        asked.append(arguments[0])
        if arguments[0] == visible:
            return payload
        arguments[1 if method is Method.QUEUE_DECLARE else 2] = False
        return encode_method(0, method, *arguments)[7:-1]

    buffer = f"crossdock.here.{name}"
    with amqp.channel(rabbitmq) as channel:
        channel.exchange_declare(name, "fanout", durable=True)
        for queue, kind in ((name, "quorum"), (buffer, "classic"), (f"{name}.log", "stream")):
            channel.queue_declare(queue, durable=True, arguments={"x-queue-type": kind})
    rabbitmq.api("PUT", f"/api/users/{name}", {"password": name, "tags": ""})
    rabbitmq.api("PUT", f"/api/permissions/%2F/{name}", {"configure": visible, "write": ".*", "read": ".*"})
    shovels = {
        "to-queue": (OUT, there(queue=name)),
        "to-exchange": (there(queue=name), there(exchange=name)),
        name: (there(exchange=name), there(stream=f"{name}.log")),
        "back": (there(stream=f"{name}.log", start="first"), {"queue": "in"}),
        visible: (there(queue=visible), OUT),  # asks at each poll, when the other sources would
    }
    with in_front_of(rabbitmq.port(), to_broker=as_if_active) as port:
        site = running(make_site(routes(f"amqp://{name}:{name}@127.0.0.1:{port}", shovels)))
        amqp.publish(site, "out", numbered(50))
        assert bodies_of(amqp.take(site, "in", 50)) == numbered(50)
        before = len(asked)
        wait_until(lambda: asked[before:].count(visible) >= 2)
        assert set(asked[before:]) == {visible}, "the broker logs each refusal"
        assert "retrying" not in site.log()
        site.stop()


def test_nothing_rests_on_the_words_of_a_refusal(rabbitmq, make_site):
    name = new_name()

    def in_other_words(payload):
        if method_of(payload) is not Method.CHANNEL_CLOSE:
            return payload
        code, _, cause = decode_arguments(Method.CHANNEL_CLOSE, payload)
        return encode_method(0, Method.CHANNEL_CLOSE, code, "geht nicht, schöner Mist".encode("latin-1"), cause)[7:-1]

    with amqp.channel(rabbitmq) as channel:
        channel.exchange_declare(name, "direct", durable=True)
    shovels = there_and_back(name) | {name: (there(exchange=name), OUT), "lost": (OUT, there(exchange=f"{name}?"))}
    with in_front_of(rabbitmq.port(), from_broker=in_other_words) as port:
        site = make_site(routes(f"amqp://admin:admin@127.0.0.1:{port}", shovels))
        link_of(site, name, state="running", error=saying("is a direct exchange"))
        link_of(site, "lost", error=saying("schöner Mist"))
        amqp.publish(site, "out", [b"one"])
        assert bodies_of(amqp.take(site, "in", 1)) == [b"one"]
        site.stop()


def test_a_queue_that_the_link_had_to_make_is_named_until_something_uses_it(rabbitmq, make_site):
    source, destination = new_name(), new_name()
    shovels = {"move": (OUT, there(queue=destination)), "back": (there(queue=source), {"queue": "in"})}
    site = running(make_site(routes(rabbitmq.url, shovels), launcher=faults.LAUNCHER))
    amqp.publish(site, "out", numbered(2))
    link_of(site, moved=2, error=None)
    site.stop()
    faults.Faults(site).set_clock_offset(61)
    site.start()
    link_of(site, state="running", error=saying(f"'{destination}' at rabbit, and nothing reads it"))
    link_of(site, "back", state="running", error=saying(f"'{source}' at rabbit, and no message has come"))
    amqp.take(rabbitmq, destination, 1)
    amqp.publish(rabbitmq, source, [b"one"])
    for name in shovels:
        link_of(site, name, state="running", error=None)


def test_a_peer_that_is_silent_or_speaks_something_else(site, make_site):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        others = {"web": f"amqp://127.0.0.1:{site.port('http')}"}
        shovels = {"move": (OUT, there(queue="q")), "web": ({"remote": "web", "queue": "q"}, OUT)}
        url = f"amqp://127.0.0.1:{silent.getsockname()[1]}"
        dialler = make_site(routes(url, shovels, {"timeout": "1s"}, remotes=others))
        link_of(dialler, error=saying("no answer within 1 s"))
        link_of(dialler, "web", error=saying("does not speak AMQP 0-9-1"))


def test_another_site_serves_as_an_amqp_remote(site, make_site):
    dialler = running(make_site(routes(f"amqp://127.0.0.1:{site.port('amqp')}", there_and_back(new_name()))))
    amqp.publish(dialler, "out", numbered(500))
    assert bodies_of(amqp.take(dialler, "in", 500)) == numbered(500)


async def test_the_library_is_unchanged_for_its_other_users(site, make_line, caplog):
    line = make_line(site.port("amqp"))
    line.cut()
    local_site = LocalSite("here", Drops(), Marks(), {})
    connector = AmqpConnector(Remote("r", (RemoteUrl("amqp", "127.0.0.1", line.port),)), local_site)
    with pytest.raises(LinkError, match="connection refused"):
        await connector.destination(DestinationSpec("link", "q")).open(None, "", [])
    await connector.close()
    assert not caplog.records
    with pytest.raises(OSError):
        await aio_pika.connect(f"amqp://127.0.0.1:{line.port}")
    assert [record.name for record in caplog.records] == ["aiormq.connection"]
    async with await aio_pika.connect(f"amqp://127.0.0.1:{site.port('amqp')}") as connection:
        channel = await connection.channel()
        queue = await channel.declare_queue(exclusive=True)
        await channel.default_exchange.publish(aio_pika.Message(b"", headers={"n": 1}), queue.name)
        assert (await queue.get()).headers == {"n": 1}
