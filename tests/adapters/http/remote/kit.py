"""The webhook in the delivery suite."""

import base64
from collections import defaultdict, deque
from urllib.parse import unquote

from tests.adapters.http.remote.webhook import Webhook
from tests.adapters.link.kit import Kit, Letter

MAX_BODY = 100_000
PREFIX = "x-header-"


class Inboxes(Webhook):
    """Keeps what is posted to `/NAME/KEY`, given the right login."""

    def __init__(self):
        super().__init__()
        self.inboxes = defaultdict(deque)

    def receive(self, call):
        _, name, key = call.target.split("/")
        if call.headers["Authorization"] != "Basic " + base64.b64encode(b"link:right").decode():
            return 401
        if len(call.body) > MAX_BODY:
            return 413
        if key.endswith(".refused"):
            return 422
        own = [header for header in call.headers if header.lower().startswith(PREFIX)]
        headers = {header[len(PREFIX) :].lower(): call.header(header) for header in own}
        for entry in filter(None, ", ".join(call.headers.get_all("Header-Names", [])).split(", ")):
            spelt, name = entry.split("=")
            parts = [headers.pop(part) for part in spelt.split("+")]
            headers[unquote(name)] = parts[0] if len(parts) == 1 else unquote("".join(parts))
        self.inboxes[name].append(
            Letter(call.body, call.header("Idempotency-Key"), headers, call.header("Content-Type"))
        )
        return 204


class WebhookKit(Kit):
    name = server_name = "webhook"
    is_source = False
    max_body = MAX_BODY
    login_refused = "HTTP 401"

    @classmethod
    def make_server(cls, folder):
        return Inboxes()

    def url(self, port, password=None):
        return f"http://link:{password or 'right'}@127.0.0.1:{port}"

    def destination(self, name):
        return {"path": f"/{name}/{{key}}"}

    def refusing_destination(self, name):
        return self.destination(name)

    def take(self, name):
        inbox = self.server.inboxes[name]
        return [inbox.popleft() for _ in range(len(inbox))]
