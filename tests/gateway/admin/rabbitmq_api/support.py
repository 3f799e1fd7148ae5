"""Calls to the management API of a site or of a RabbitMQ."""

import base64
import hashlib
from urllib.parse import quote

from tests.system.access.actors import PASSWORD, unique

ADMIN = ("admin", PASSWORD)
EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}


def rabbit_hash(password):
    return base64.b64encode(b"salt" + hashlib.sha256(b"salt" + password.encode()).digest()).decode()


def segment(name):
    return quote(name, safe="")


class Api:
    def __init__(self, site, auth=None):
        self.site, self._auth = site, auth

    def call(self, method, path, body=None, headers=None):
        return self.site.http(method, f"/api/{path}", body, headers, self._auth)

    def ok(self, method, path, body=None, headers=None):
        response = self.call(method, path, body, headers)
        assert response.status < 300, response.body
        return response.json() if response.body else response.status

    def get(self, path):
        return self.ok("GET", path)

    def refusal(self, status, method, path, body=None):
        """The reason."""
        response = self.call(method, path, body)
        assert response.status == status, response.body
        return response.json()["reason"]

    def vhost(self):
        name = unique()
        self.ok("PUT", f"vhosts/{name}")
        return name

    def user(self, vhost="/", tags="", name=None, **rights):
        """With every right but those given, and a hash that is quick to check."""
        name = name or unique()
        self.ok("PUT", f"users/{name}", {"password_hash": rabbit_hash(PASSWORD), "tags": tags})
        self.permit(name, vhost, **rights)
        return name

    def permit(self, user, vhost="/", **rights):
        self.ok("PUT", f"permissions/{segment(vhost)}/{user}", EVERYTHING | rights)

    def publish(self, vhost, exchange, key, payload="", **properties):
        body = {"routing_key": key, "payload": payload, "payload_encoding": "string", "properties": properties}
        return self.ok("POST", f"exchanges/{segment(vhost)}/{exchange}/publish", body)["routed"]

    def take(self, vhost, queue, ackmode="ack_requeue_false", **options):
        body = {"count": 100, "ackmode": ackmode, "encoding": "auto"} | options
        return self.ok("POST", f"queues/{segment(vhost)}/{queue}/get", body)
