"""Editing a running site's route file, as its operator would."""

from typer.testing import CliRunner

from gateway.cli.commands import make_app


def edit(site, old, new):
    text = site.file.read_text()
    assert old in text
    site.file.write_text(text.replace(old, new))


def reload(site, routes=None):
    """The changes, each as its action, kind and name."""
    if routes is not None:
        site.rewrite(routes)
    answer = site.http("POST", "/v1/reload")
    assert answer.status == 200, answer.body
    return {(change["action"], change["kind"], change["name"]) for change in answer.json()["changes"]}


def refused(site, routes=None):
    """The errors, as one text."""
    if routes is not None:
        site.rewrite(routes)
    answer = site.http("POST", "/v1/reload")
    assert answer.status == 422, answer.body
    return "\n".join(answer.json()["errors"])


def leftovers(site):
    return {each["name"]: each["messages"] for each in site.http("GET", "/v1/routes").json()["leftovers"]}


def command(site, name, *arguments):
    env = {"CROSSDOCK_URL": f"http://127.0.0.1:{site.port('http')}"}
    if site.auth:
        env["CROSSDOCK_USER"] = ":".join(site.auth)
    return CliRunner().invoke(make_app([name]), [name, *map(str, arguments)], env=env, catch_exceptions=False)
