"""Stored users and RabbitMQ's permissions, on every protocol."""

import pytest

from broker.model.regex_permissions import expanded, matcher
from tests.system.access.actors import TOPICS, Denied

PROTOCOLS = ["amqp", "mqtt", "mqtt-qos0", "stomp", "nats", "http", "link"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_topic_permissions(api, at, protocol):
    vhost = api.vhost()
    user = api.user(vhost, configure="", write=r"^amq\.topic$", read=r"^amq\.topic$")
    rights = {"exchange": TOPICS, "write": r"^{username}\.[0-9]+$", "read": r"^{username}\.(\*\.)?#$"}
    api.ok("PUT", f"topic-permissions/{vhost}/{user}", rights)
    listener = at(api.site, protocol, user, vhost)
    listener.listen(TOPICS, f"{user}.#")
    sender = listener if protocol == "link" else at(api.site, protocol, user, vhost)
    sender.publish(TOPICS, f"{user}.12", b"mine")
    assert listener.hear().body == b"mine"
    with pytest.raises(Denied):
        at(api.site, protocol, user, vhost).publish(TOPICS, f"{user}.x")
    with pytest.raises(Denied):
        at(api.site, protocol, user, vhost).listen(TOPICS, "#")
    with pytest.raises(Denied):
        at(api.site, protocol, user, "/").publish(TOPICS, f"{user}.1")


def test_names_are_matched_as_on_rabbitmq(api, at):
    vhost = api.vhost()
    user = api.user(vhost, configure=r"^(?!secret)", write="jobs", read="")
    client = at(api.site, "amqp", user, vhost)
    client.call("queue_declare", "my.jobs.1")
    for refused in (
        lambda: client.call("queue_declare", "secret.1"),
        lambda: client.call("basic_get", "my.jobs.1"),
        lambda: client.publish("", "my.jobs.1"),
    ):
        with pytest.raises(Denied, match="refused for user"):
            refused()
    api.permit(user, vhost, write=r"^amq\.default$")
    client.publish("", "my.jobs.1", b"now")
    assert client.call("basic_get", "my.jobs.1")[2] == b"now"


def test_a_user_of_the_route_file_can_be_let_into_a_stored_vhost(api, at):
    vhost = api.vhost()
    with pytest.raises(Denied):
        at(api.site, "amqp", "app", vhost)
    api.permit("app", vhost, configure="^mine$")
    client = at(api.site, "amqp", "app", vhost)
    client.call("queue_declare", "mine")
    with pytest.raises(Denied):
        client.call("queue_declare", "yours")
    at(api.site, "amqp", "app").call("queue_declare", f"still-free-{vhost}", exclusive=True)


def test_an_expression_that_would_backtrack_for_ever_is_answered(api, at):
    vhost = api.vhost()
    client = at(api.site, "amqp", api.user(vhost, configure="^(a+)+(a|aa)*$"), vhost)
    with pytest.raises(Denied):
        client.call("queue_declare", "a" * 250 + "!")
    client.call("queue_declare", "a" * 250)


@pytest.mark.parametrize(
    ("expression", "matched", "unmatched"),
    [
        ("b", "abc", "ac"),
        (r"^(?!amq\.)(?!x[)|]).*z$", "xaz", "x)z"),
        (r"^(?!a|b(c|d))", "be", "bd"),
        (r"^((?!secret).)*$", "open", "my.secret.1"),
        (expanded("^{client_id}$", "u", "/", "a.*é"), "a.*é", "abé"),
        (expanded("^{client_id}.*|x", "u", "/", ""), "x", "a"),
    ],
)
def test_expressions(expression, matched, unmatched):
    assert matcher(expression)(matched.encode())
    assert not matcher(expression)(unmatched.encode())


@pytest.mark.parametrize(
    "expression",
    ["^(?!a)b|c", "a(?=b)", r"(a)\1", "^(?!a", "a" * 9000, "((a{99}){99}){99}"],
    ids=lambda text: text[:12],
)
def test_expressions_that_cannot_be_kept_to_are_refused(expression):
    with pytest.raises(ValueError, match=r"not supported|longer than|repetition"):
        matcher(expression)
