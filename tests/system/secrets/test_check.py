"""`crossdock check` shows no secret, whatever slip is made on the line that holds it."""

import contextlib
import re

import pytest
import typer

from gateway.cli.check import check
from tests.system.secrets.markers import leaks_in
from tests.system.secrets.routes import ENV, FILES, route_file

PORTS = dict.fromkeys(("amqp", "mqtt", "stomp", "nats", "http", "echo", "web", "down"), 1)  # none is dialled
VALUE = r"(: |- )(\S.*)"
# Each is a pattern and what takes its place, once in each line with a secret.
SLIPS = {
    "a misspelt key": (r"(\w): ", r"\1x: "),
    "no space after the colon": (r"(password|key|Key|url|hash): ", r"\1:"),
    "no colon": (r"(password|key|Key|url|hash): ", r"\1 "),
    "no key": (r"[\w-]*(password|key|Key|url|hash): ", ""),
    "the key twice": (r"(.+)", r"\1\n\1"),
    "a list": (VALUE, r"\1[\2, \2]"),
    "a mapping": (VALUE, r"\1{\2}"),
    "a colon after the value": (VALUE, r"\1\2: x"),
    "an open quote": (VALUE, r'\1"\2'),
    "a bad escape": (VALUE, r'\1"\2\\q"'),
    "a control character": (VALUE, r'\1"\2\\n\\0x"'),
    "an alias": (VALUE, r"\1*\2"),
    "a tag": (VALUE, r"\1!\2"),
    "an open variable": (VALUE, r"\1${\2"),
    "a tab": (r"^ ", "\t"),
    "less indentation": (r"^  ", ""),
    "more indentation": (r"^", "  "),
    "cut short": (r"(Xk9)y+|(.)=*$", r"\1\2"),
    "an unknown scheme": (r"://", "x://"),
    "no scheme": (r"\w+://", ""),
    "one slash": (r"://", ":/"),
    "a bad port": (r"127.0.0.1:1", "127.0.0.1:x"),
    "no host": (r"@127.0.0.1:1", ""),
    "a slash in the password": (r"@", "/x@"),
    "a hash sign in the password": (r"@", "#x@"),
    "a bracket in the password": (r"@", "[x@"),
}


@pytest.fixture
def output_of(tmp_path, capsys, monkeypatch):
    for name, content in FILES.items():
        (tmp_path / name).write_text(content)
    for name, value in ENV.items():
        monkeypatch.setenv(name, value)

    def run(text, **options):
        (tmp_path / "routes.yaml").write_text(text)
        with contextlib.suppress(typer.Exit):
            check([tmp_path / "routes.yaml"], **options)
        return "".join(capsys.readouterr())

    return run


def short_files():
    """Each section by itself, and one remote for each way to write a secret. They are checked by the hundred."""
    text = route_file(PORTS)
    remotes = re.findall(r"(?m)^  (?:amqp-(?:refused|down|tls)|nats-token|hook-200):\n(?:    .*\n)+", text)
    store, users, auth = re.findall(r"(?m)^(?:store|users|auth):\n(?: .*\n)+", text)
    return [store, users, auth + "users: {staff: {}}\n", *(f"remotes:\n{each}" for each in remotes)]


@pytest.mark.parametrize(("options", "verdict"), [({}, ": ok"), ({"as_json": True, "no_secrets": True}, '"ok": true')])
def test_a_sound_file(output_of, options, verdict):
    output = output_of(route_file(PORTS), **options)
    assert verdict in output
    assert leaks_in(output) == {}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip(output_of, slip):
    outputs = []
    for lines in map(str.splitlines, short_files()):
        for at, line in enumerate(lines):
            changed = re.sub(*SLIPS[slip], line, count=1)
            if changed != line and (leaks_in(line) or "${" in line):
                outputs.append(output_of("\n".join([*lines[:at], changed, *lines[at + 1 :]])))
    assert any("failed" in output for output in outputs)
    assert leaks_in("\n".join(outputs)) == {}
