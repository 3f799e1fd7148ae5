"""Asking a site as its operator would."""

from urllib.parse import quote

from typer.testing import CliRunner

from gateway.cli.commands import make_app
from tests.support.wait import wait_until


def trace(site, message_id, query=""):
    response = site.http("GET", f"/v1/trace/{quote(message_id, safe='')}{query}")
    assert response.status == 200, response.body
    return response.json()


def events(found, site=None):
    return [event["event"] for event in found["events"] if site in (None, event["site"])]


def states(found):
    return {each["site"]: each["state"] for each in found["sites"]}


def told(site, message_id, wanted, at=None):
    """The trace, once it has just these events: at one site, or at all."""
    last = []

    def has_them():
        last[:] = [trace(site, message_id)]
        return events(last[0], at) == wanted.split() and last[0]

    return wait_until(has_them, 30, f"the events {wanted}", show=lambda: last)


def crossdock(site, *words, **options):
    login = ["--user", ":".join(site.auth)] if site.auth else []
    arguments = [*map(str, words), "--url", f"http://127.0.0.1:{site.port('http')}", *login]
    return CliRunner().invoke(make_app([words[0]]), arguments, catch_exceptions=False, **options)
