"""What a newcomer types wrongly, and reads in `--help`."""

import re
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from gateway.cli.client.http import SiteLocator
from gateway.cli.commands import make_app
from gateway.cli.terminal import CommandError
from gateway.routes import loader
from tests.support.build import PROJECT

pytestmark = pytest.mark.usefixtures("nothing_names_a_site")


def crossdock(line):
    words = line.split()
    return CliRunner().invoke(make_app(words[:1]), words, catch_exceptions=False)


def test_each_command_answers_to_h_and_explains_its_arguments():
    app = make_app()
    commands = typer.main.get_command(app).commands
    commands |= {f"parked {name}": command for name, command in commands["parked"].commands.items()}
    for name, command in commands.items():
        usage, _, rest = crossdock(f"{name} -h").stdout.partition("\n")
        assert not re.search(r"<(list|str|int|path)", rest, re.IGNORECASE), rest
        assert f" {name} [OPTIONS]" in usage and "[[" not in usage
        assert all(parameter.help for parameter in command.params), name


def test_run_without_a_file_offers_one_that_works(tmp_path):
    command = [sys.executable, "-m", "gateway", "run", tmp_path / "routes.yaml"]
    refused = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, timeout=60)
    assert refused.returncode == 1
    (tmp_path / "routes.yaml").write_text(re.search("the line `(.*)` is enough", refused.stderr)[1])
    assert loader.load("routes.yaml").listeners


def test_a_file_without_an_http_listener_is_told_what_to_add(tmp_path):
    (tmp_path / "routes.yaml").write_text("listen: {mqtt: 1883}")
    assert "such as `http: 15672` under `listen`" in crossdock("status").stderr


@pytest.mark.parametrize("url", ["15672", "http://15672"])
def test_a_bare_port_is_not_taken_for_an_address(url):
    with pytest.raises(CommandError, match=r"as in http://127\.0\.0\.1:15672"):
        SiteLocator(url).find()


def test_mistakes_with_a_running_site_are_explained(make_site):
    site = make_site('users: {ann: {password: secret}}\nqueues: {q: {bind: {topic: "v1.0"}}}')
    http, mqtt = (f"127.0.0.1:{site.port(protocol)}" for protocol in ("http", "mqtt"))
    assert "that is not its `http` listener" in crossdock(f"status --url {mqtt}").stderr
    assert "write http://" in crossdock(f"status --url https://{http}").stderr
    assert "no password was found" in crossdock(f"pub a x --url {http} -u ann").stderr
    assert "/ divides the levels" in crossdock(f"pub a.b x --url {http} -u ann:secret").stderr
    assert crossdock(f"pub v1.0 x --url {http} -u ann:secret").stderr == ""
