"""A hub with something of everything, and a plant that dials in. `make` is as `make_site`."""

import contextlib
from urllib.parse import quote

from tests.support import amqp
from tests.support.site_peer import SitePeer
from tests.support.wait import wait_until

PASSWORD = "three-in-the-morning"
ADMIN = ("ada", PASSWORD)

# Nothing listens on CLOUD_PORT, and the hub stands in for `erp` itself.
HUB = f"""
site: hq
listen: {{amqp: "${{AMQP_PORT}}", mqtt: "${{MQTT_PORT}}", http: "${{HTTP_PORT}}"}}
users:
  ada: {{password: {PASSWORD}, role: admin, vhosts: ["/", lab]}}
  mo: {{password: {PASSWORD}, role: monitor}}
  app: {{password: {PASSWORD}}}
  plants: {{password: {PASSWORD}, sites: "plant-*"}}
remotes:
  cloud: "mqtt://127.0.0.1:${{CLOUD_PORT}}"
  erp: "amqp://app:{PASSWORD}@127.0.0.1:${{AMQP_PORT}}"
exchanges:
  telemetry: topic
  billing: direct
  failures: fanout
queues:
  readings: {{bind: {{exchange: telemetry, key: "#"}}}}
  invoices: {{bind: {{exchange: billing, key: invoice}}}}
  jobs: {{max_length: 1, dead_letter: {{exchange: failures}}}}
  jobs.failed: {{bind: {{exchange: failures}}}}
streams:
  audit: {{bind: {{exchange: telemetry, key: "#"}}, max_length: 100000}}
shovels:
  alarms: {{from: {{topic: "alarms/#"}}, to: {{remote: cloud}}, retry: {{first: 10s}}}}
  orders: {{from: {{queue: orders.out}}, to: {{remote: erp, queue: orders.in}}}}
  reports: {{from: {{queue: reports.out}}, to: {{remote: erp, queue: reports.in}}}}
  payments: {{from: {{topic: "pay/#"}}, to: {{exchange: billing, key: "{{1}}"}}}}
vhosts:
  lab: {{queues: {{samples: }}}}
"""

PLANT = f"""
site: {{name}}
store: memory
remotes:
  hq: "crossdock://plants:{PASSWORD}@127.0.0.1:{{port}}"
shovels:
  telemetry:
    from: {{{{topic: "sensors/#"}}}}
    to: {{{{remote: hq, exchange: telemetry}}}}
  commands:
    from: {{{{remote: hq, topic: "commands/{{name}}/#"}}}}
    to: {{{{topic: "{{{{key}}}}"}}}}
"""


def start_plant(make, hub, name="plant-1"):
    plant = make(PLANT.format(name=name, port=hub.port("http")))
    wait_until(lambda: all(link["state"] == "running" for link in plant.links().values()))
    return plant


def park(hub, key, bodies, ids, **properties):
    """`billing` routes only the key `invoice`."""
    before = hub.links()["payments"]["parked"]
    amqp.publish(hub, f"pay.{key}", bodies, "amq.topic", ids, **properties)
    wait_until(lambda: hub.links()["payments"]["parked"] == before + len(bodies))


def api(site, method, *names, body=None):
    """`api(site, "GET", "queues", "/", "jobs")`. None if there is no such thing."""
    response = site.http(method, "/api/" + "/".join(quote(name, safe="") for name in names), body)
    assert response.status < 300 or response.status == 404, response.body
    return response.json() if response.body and response.status != 404 else None


@contextlib.contextmanager
def visitor(hub, name):
    """A site that only greets: hundreds of whole sites would be too dear."""
    with SitePeer.dial(hub, name) as peer:
        peer.hello("plants", PASSWORD, remote="hq", links=[])
        yield
