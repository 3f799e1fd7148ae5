"""The routes under /v1/parked."""

from urllib.parse import urlencode

from tests.support.wait import wait_until


def listed(site, queue, **query):
    response = site.http("GET", f"/v1/parked/messages?{urlencode({'queue': queue, **query})}")
    return response.json()["messages"] if response.status == 200 else []


def waiting(site, queue, count):
    wait_until(lambda: len(listed(site, queue, limit=1000)) == count, 30, show=lambda: listed(site, queue))
    return listed(site, queue, limit=1000)


def order(site, action, queue, **choice):
    response = site.http("POST", f"/v1/parked/{action}", {"queue": queue, **choice})
    assert response.status == 200, response.body
    return response.json()
