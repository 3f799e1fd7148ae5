"""`crossdock pause`, `resume` and `forget`: orders about links, and about sites that link in."""

from typing import Annotated

from gateway.cli.client.http import AdminClient, admin_command, path_to
from gateway.cli.options import AsJson, Yes, argument
from gateway.cli.terminal import confirm, note, print_json, say
from gateway.routes.units import counted

LinkName = Annotated[str, argument("LINK", "A shovel or a federation, as `crossdock status` names it.")]


@admin_command
def pause(site: AdminClient, link: LinkName, as_json: AsJson = False) -> None:
    """Stop a link's messages, also past a restart. They wait at its source."""
    _order(site, link, "pause", as_json)


@admin_command
def resume(site: AdminClient, link: LinkName, as_json: AsJson = False) -> None:
    """Let a paused link go on."""
    _order(site, link, "resume", as_json)


def _order(site: AdminClient, name: str, action: str, as_json: bool) -> None:
    link = site.post(f"{path_to('links', name)}/{action}")
    if as_json:
        print_json(link)
    else:
        cause = f": {link['error']}" if link["state"] == "retrying" else ""
        say(f"link {link['name']} is {link['state']}, with {counted(link['backlog'], 'message')} waiting{cause}")
    if not link["stored"]:
        note("warning: the store has not committed this yet, so a restart would undo it; see `crossdock status`")


@admin_command
def forget(
    site: AdminClient,
    name: Annotated[str, argument("SITE", "One that has linked in, and is away.")],
    yes: Yes = False,
) -> None:
    """Stop waiting for a site that is gone for good. Its buffers keep their messages until `prune`."""
    confirm(f"Collect no more messages for site {name}?", yes)
    site.post(f"{path_to('sites', name)}/forget")
    say(f"site {name} is forgotten")
