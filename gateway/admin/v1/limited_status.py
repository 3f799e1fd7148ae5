"""A site's status, cut down to what a limited admin may see."""

from typing import Any, Final

from msgspec import to_builtins

from broker.inspect.scope import Scope
from gateway.observe.health.problem import ERROR, Problem

# They tell whether the site works, and name nothing in a vhost. A field that is not known here is emptied.
_OF_THE_MACHINE: Final = ("site", "version", "uptime_seconds", "healthy", "store")


def within(scope: Scope, status: dict[str, Any]) -> dict[str, Any]:
    if scope.is_site_wide:
        return status
    status = to_builtins(status, enc_hook=str)
    links, totals = [link for link in status["links"] if scope.has_all_of(link["vhost"])], scope.totals()
    emptied = {name: type(value)() if isinstance(value, list | dict) else None for name, value in status.items()}
    return emptied | {
        **{name: status[name] for name in _OF_THE_MACHINE},
        "problems": _problems(scope, status["problems"], {link["name"] for link in links}),
        "flow": status["flow"] | {"held_back": {}},
        "links": links,
        "streams": [each for each in status["streams"] if scope.has_queue(each["vhost"], each["name"])],
        "dead_letters": [each for each in status["dead_letters"] if scope.has_queue(each["vhost"], each["queue"])],
        "route_file": status["route_file"] | {"errors": []},
        "totals": {
            "connections": totals.connections,
            "connection_limit": status["totals"]["connection_limit"],
            "queues": totals.queues,
            "consumers": totals.consumers,
            "ready": totals.ready,
            "unacked": totals.unacknowledged,
        },
    }


def _problems(scope: Scope, every: list[dict[str, Any]], links: set[str]) -> list[dict[str, Any]]:
    """The others are only counted, so that the site does not look healthy while something is wrong."""
    own: list[dict[str, Any]] = []
    others: list[dict[str, Any]] = []
    for problem in every:
        kind, name = problem["kind"], problem["name"]
        is_own_queue = kind in ("parked", "stream") and scope.has_queue(problem["vhost"], name)
        (own if is_own_queue or (kind == "link" and name in links) else others).append(problem)
    if others:
        text, advice = f"further problems: {len(others)}", "a monitor or an admin of the whole site can see them"
        own.append(Problem(others[0]["severity"], "elsewhere", "elsewhere", "", text, advice).described())
    return sorted(own, key=lambda problem: problem["severity"] != ERROR)
