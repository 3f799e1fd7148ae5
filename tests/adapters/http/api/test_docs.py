"""OpenAPI."""

import json
import re

from tests.adapters.http.api.clients import drain, publish


def test_openapi_describes_every_route_completely(web):
    spec = web.http("GET", "/openapi.json").json()
    routes = {f"{method.upper()} {path}" for path, methods in spec["paths"].items() for method in methods}
    assert routes >= {
        *(f"{method} /v1/{kind}s/{{{kind}}}" for method in ("GET", "POST") for kind in ("topic", "exchange")),
        *(f"POST /v1/queues/{{queue}}{verb}" for verb in ("", "/pull", "/ack", "/nack", "/extend")),
        *("GET /v1/streams/{stream}", "POST /v1/streams/{stream}", "GET /v1/streams/{stream}/messages"),
        "GET /v1/links",
    }
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(spec))) <= set(spec["components"]["schemas"])
    for path, methods in spec["paths"].items():
        for about in methods.values():
            in_path = [given["name"] for given in about.get("parameters", ()) if given["in"] == "path"]
            assert in_path == re.findall(r"\{(\w+)\}", path)


def test_the_options_in_openapi_are_those_that_each_route_takes(web):
    for path, methods in web.http("GET", "/openapi.json").json()["paths"].items():
        for method, about in methods.items():
            if about["tags"][0] in ("publish", "subscribe", "pull", "settle", "read"):
                error = web.http(method.upper(), re.sub(r"\{\w+\}", "a", path) + "?unheard=1").json()["error"]
                described = {given["name"] for given in about["parameters"] if given["in"] == "query"}
                assert set(error.partition("takes ")[2].split(", ")) == described


def test_a_pulled_message_has_only_described_fields(web, queue):
    publish(web, f"/v1/queues/{queue}", b"\xff", {"Reply-To": "r", "X-Header-A": "b"})
    schema = web.http("GET", "/openapi.json").json()["components"]["schemas"]["Delivery"]
    assert set(schema["required"]) < set(drain(web, queue)[0]) < set(schema["properties"])
