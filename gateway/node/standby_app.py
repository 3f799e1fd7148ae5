"""What the HTTP listeners of a standby serve: the probes, and a refusal for all else."""

from fastapi import FastAPI
from fastapi.responses import JSONResponse

from adapters.http.server.server import HttpServer
from adapters.transport.tls import TlsAcceptor


def standby_server(tls: TlsAcceptor | None) -> HttpServer:
    app = FastAPI(docs_url=None, redoc_url=None, openapi_url=None)

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz")
    async def readiness() -> JSONResponse:
        return JSONResponse({"status": "standby"}, 503)

    @app.exception_handler(404)
    async def refuse(*_: object) -> JSONResponse:
        body = {"error": "this node is a standby; the site's active node serves", "code": "standby"}
        return JSONResponse(body, 503, {"Retry-After": "1", "Connection": "close"})

    return HttpServer(app, tls)
