"""The ends of links on a webhook."""

from collections import defaultdict

from adapters.http.remote.destination import ReconnectState, WebhookDestination
from adapters.link.checkpoints import LocalSite
from adapters.link.contract import Source
from adapters.link.specs import DestinationSpec, Remote, SourceSpec
from adapters.transport.client import Goodbyes


class HttpConnector:
    """Makes the destinations of all links to one webhook."""

    def __init__(self, remote: Remote, local_site: LocalSite) -> None:
        self._remote = remote
        self._states: defaultdict[str, ReconnectState] = defaultdict(lambda: ReconnectState(remote))  # by link
        self._goodbyes = Goodbyes()

    def source(self, spec: SourceSpec) -> Source:
        raise TypeError("a webhook is no source")

    def destination(self, spec: DestinationSpec) -> WebhookDestination:
        return WebhookDestination(self._remote, spec, self._states[spec.link], self._goodbyes)

    async def close(self) -> None:
        await self._goodbyes.wait()
