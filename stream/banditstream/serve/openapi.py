"""The OpenAPI document, made from the routes and from the types that decode their bodies."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from banditstream.formats.events import MAX_EVENT_BYTES
from banditstream.serve.access import KEY_HEADER
from banditstream.serve.routes import PARAMETER, Error, Route

_REFUSALS = {
    "400": "The request is not usable. The message names the field",
    "401": "The key is missing or wrong",
    "403": "A browser called a server that has no key",
    "413": f"The body has over {MAX_EVENT_BYTES:,} bytes",
    "503": "The model is still loading, or Kafka did not store the report. Send it again",
}
_PAGES = {
    "/healthz": {"200": "The process answers"},
    "/readyz": {"200": "Every process has its model", "503": "The server is starting or stopping"},
    "/metrics": {"200": "Prometheus metrics, summed over the processes"},
}
_EVENT_ID = {
    "name": PARAMETER.strip("{}"),
    "in": "path",
    "required": True,
    "schema": {"type": "string", "minLength": 1, "maxLength": 256},
}


def document(routes: Sequence[Route]) -> dict[str, Any]:
    kinds = [Error, *(kind for route in routes for kind in (route.takes, route.gives) if kind)]
    schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    bodies = {
        kind: {"content": {"application/json": {"schema": schema}}}
        for kind, schema in zip(kinds, schemas, strict=True)
    }
    paths: dict[str, Any] = {}
    for route in routes:
        responses = {str(route.status): {"description": "Done", **bodies.get(route.gives, {})}}
        responses |= {status: {"description": cause, **bodies[Error]} for status, cause in _REFUSALS.items()}
        operation = {"operationId": route.answer.__name__, "summary": route.summary, "responses": responses}
        if route.takes:
            operation["requestBody"] = {"required": True, **bodies[route.takes]}
        paths[route.path] = {"post": operation, "parameters": [_EVENT_ID] * (PARAMETER in route.path)}
    for path, meanings in _PAGES.items():
        text = {"content": {"text/plain": {"schema": {"type": "string"}}}}
        responses = {status: {"description": meaning, **text} for status, meaning in meanings.items()}
        paths[path] = {"get": {"operationId": path[1:], "security": [], "responses": responses}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "banditstream", "version": version("banditstream")},
        "security": [{"bearer": []}, {"subscription": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "subscription": {"type": "apiKey", "in": "header", "name": KEY_HEADER},
            },
        },
    }
