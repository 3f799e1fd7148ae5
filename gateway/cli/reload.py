"""`crossdock reload`."""

from gateway.cli.client.admin import Admin, admin_command
from gateway.cli.errors import CommandError
from gateway.cli.options import AsJson
from gateway.cli.plan import LOADING_SECONDS, show


@admin_command
def reload(site: Admin, as_json: AsJson = False) -> None:
    """Have a running site apply its route file. It does so whole or not at all."""
    try:
        outcome = site.post("/v1/reload", wait=LOADING_SECONDS)
    except CommandError as refusal:
        if "errors" in refusal.answer:
            show({"changes": [], **{part: refusal.answer[part] for part in ("warnings", "errors")}}, as_json, "")
        raise
    show(outcome, as_json, "nothing has changed")
