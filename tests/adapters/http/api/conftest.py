"""Two sites serve most of these tests: an open one with small limits, and one with users."""

import pytest

from tests.adapters.http.api.clients import MESSAGE_SIZE, PAGE, new_name
from tests.support import amqp, faults


@pytest.fixture(scope="session")
def web(make_session_site):
    routes = f"""
        listen:
          http:
            - ${{HTTP_PORT}}
            - {{address: "${{CORS_PORT}}", origins: ["{PAGE}", "http://friend.test:${{HTTP_PORT}}"]}}
          amqp: ${{AMQP_PORT}}
        limits: {{message_size: {MESSAGE_SIZE}, memory: 200MiB}}
        queues:
          once: {{dedup: 1h}}
          near:
          far:
        shovels:
          over: {{from: {{queue: near}}, to: {{queue: far}}}}
    """
    return make_session_site(routes, launcher=faults.LAUNCHER)


@pytest.fixture(scope="session")
def closed(make_session_site):
    routes = """
        listen:
          http:
            - ${HTTP_PORT}
            - {address: "${LAB_PORT}", vhost: lab, serve: clients}
            - {address: "${LINKS_PORT}", serve: links}
        users:
          ann: {password: "pä:ss", vhosts: [/, lab]}
          bob: {password: bobs}
          root: {password: "${ROOT_PASSWORD}", role: admin}
          eye: {password: eyes, role: monitor}
        queues:
          jobs:
          bobs:
        vhosts:
          lab:
            queues:
              samples:
    """
    return make_session_site(routes, env={"ROOT_PASSWORD": "roots"})


@pytest.fixture
def channel(web):
    with amqp.channel(web) as channel:
        channel.confirm_delivery()
        yield channel


@pytest.fixture
def make_queue(channel):
    def make(name=None, auto_delete=False, **arguments):
        arguments = {"x-" + key.replace("_", "-"): value for key, value in arguments.items()}
        return channel.queue_declare(
            name or new_name(), durable=True, auto_delete=auto_delete, arguments=arguments
        ).method.queue

    return make


@pytest.fixture
def queue(make_queue):
    return make_queue()
