"""The routes for clients."""

from fastapi import APIRouter

from adapters.http.logins import Logins
from adapters.http.publish import Publishing
from adapters.http.traffic import Traffic


def client_routes(traffic: Traffic, logins: Logins) -> APIRouter:
    router = APIRouter()
    publishing = Publishing(traffic, logins)
    router.post("/v1/topics/{topic:path}")(publishing.to_topic)
    router.post("/v1/exchanges/{exchange}")(publishing.to_exchange)
    router.post("/v1/queues/{queue}")(publishing.to_queue)
    return router
