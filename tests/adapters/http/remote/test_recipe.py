"""docs/recipes/webhook.md, as it is written."""

import json
import re
import shutil
import subprocess

import pytest

from tests.gateway.links.pairs import link_of
from tests.support.build import PROJECT

RECIPE = dict(re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (PROJECT / "docs/recipes/webhook.md").read_text()))


@pytest.mark.skipif(not shutil.which("curl"), reason="the recipe uses curl")
def test_the_recipe(make_site, make_webhook):
    webhook = make_webhook()
    environment = {"BILLING_URL": f"http://127.0.0.1:{webhook.port()}/hooks", "BILLING_TOKEN": "t0ken"}
    site = make_site(RECIPE["yaml"].replace(":-15672", ""), env=environment)
    commands = RECIPE["sh"].replace("localhost:15672", f"--noproxy '*' 127.0.0.1:{site.port('http')}")
    output = subprocess.run(["sh", "-ec", commands], capture_output=True, text=True, check=True).stdout
    assert json.JSONDecoder().raw_decode(output)[0]["id"] == "pay-77"
    assert '"invoices"' in output
    link_of(site, "invoices", moved=1, backlog=0)
    [call] = webhook.calls
    head, body = RECIPE["http"].strip().split("\n\n")
    request_line, *lines = head.splitlines()
    assert (f"POST {call.target} HTTP/1.1", call.body.decode()) == (request_line, body)
    assert {*lines, "Authorization: Bearer t0ken"} <= {f"{name}: {value}" for name, value in call.headers.items()}
