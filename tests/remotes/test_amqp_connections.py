"""Reaching an AMQP remote: logins, TLS, peers that are something else, and the client library's other users."""

import asyncio
import contextlib
import socket
import ssl
import subprocess
import threading
from urllib.parse import quote

import aio_pika
import pytest

from adapters.amqp.remote import AmqpConnector
from adapters.ends.contract import WayDown
from adapters.ends.specs import DestinationSpec, Remote, RemoteUrl
from tests.links.pairs import link_of, saying
from tests.remotes.amqp_rig import routes, running, there
from tests.remotes.rig import new_name
from tests.support import amqp
from tests.support.amqp import bodies_of, numbered

OUT = {"queue": "out"}


def there_and_back(name):
    return {"move": (OUT, there(queue=name)), "back": (there(queue=name), {"queue": "in"})}


@contextlib.contextmanager
def tls_in_front_of(port, folder):
    """Asks for a client certificate. Yields its own port. One certificate serves both sides, and as the authority."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run(["openssl", *request.split(), *names], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    context.load_cert_chain(cert, key)
    context.verify_mode = ssl.CERT_REQUIRED

    async def copy(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)
                await writer.drain()

    async def carry(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async def serve():
        async with await asyncio.start_server(carry, sock=listener, ssl=context):
            await asyncio.to_thread(done.wait)

    listener, done = socket.create_server(("127.0.0.1", 0)), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=(serve(),))
    thread.start()
    try:
        yield listener.getsockname()[1]
    finally:
        done.set()
        thread.join()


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
    home = type("Home", (), {"site": "here"})
    connector = AmqpConnector(Remote("r", (RemoteUrl("amqp", "127.0.0.1", line.port),)), home)
    with pytest.raises(WayDown, match="connection refused"):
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
