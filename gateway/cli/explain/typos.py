"""Finds links whose queue at another site is one typo from a queue that that site's file declares."""

from collections.abc import Iterator, Sequence

from gateway.cli.explain.files import SiteFile
from gateway.cli.explain.network import Network
from gateway.routes.problems import Diagnostic, printable, quote
from gateway.routes.typos import one_typo_from


def typos_between(network: Network, files: Sequence[SiteFile]) -> Iterator[tuple[SiteFile, Diagnostic]]:
    by_site = {file.routes.site: file for file in files}
    for flow in network.flows:
        shovel, file = flow.shovel, by_site[flow.owner.name]
        for end, site in ((shovel.source, flow.start), (shovel.destination, flow.goal)):
            if end.remote is None or end.queue is None or site.routes is None or shovel.name not in file.shovels:
                continue
            declared = site.routes.vhosts[end.vhost].queues if end.vhost in site.routes.vhosts else {}
            if end.queue not in declared and (meant := one_typo_from(end.queue, declared)):
                cause = f"site {site.name} declares no queue {quote(end.queue)}; did you mean {quote(meant)}?"
                yield file, Diagnostic(file.shovels[shovel.name], printable(cause), is_warning=True)
