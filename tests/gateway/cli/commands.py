"""The offline commands, called in this process."""

import json
from typing import NamedTuple

import typer
from typer.testing import CliRunner

from gateway.cli.check import check, schema
from gateway.cli.explain.command import explain
from gateway.cli.importing.command import import_


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


def crossdock(*arguments):
    app = typer.Typer(rich_markup_mode=None, add_completion=False)
    app.command()({"check": check, "explain": explain, "import": import_, "schema": schema}[arguments[0]])
    result = CliRunner().invoke(app, [str(each) for each in arguments[1:]], catch_exceptions=False)
    return Ran(result.exit_code, result.stdout, result.stderr)
