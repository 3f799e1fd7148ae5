"""`crossdock forget`."""

from typing import Annotated

import typer

from gateway.cli.client.admin import Admin, admin_command, segment
from gateway.cli.options import Yes
from gateway.cli.terminal import confirm, say


@admin_command
def forget(
    site: Admin,
    name: Annotated[str, typer.Argument(metavar="SITE", help="One that has linked in, and is away.")],
    yes: Yes = False,
) -> None:
    """Stop waiting for a site that is gone for good. Its buffers keep their messages until `prune`."""
    confirm(f"Collect no more messages for site {name}?", yes)
    site.post(f"/v1/sites/{segment(name)}/forget")
    say(f"site {name} is forgotten")
