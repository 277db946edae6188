"""Describes the bodies that handlers read for themselves.

FastAPI would read a body whole, and before the session is checked. So handlers parse their own,
and name its shapes here for the OpenAPI document.
"""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from piecework.protocol.wire.base import Wire

_REFERENCE = "#/components/schemas/{model}"
_request_shapes: set[type[Wire]] = set()


def takes(*shapes: type[Wire]) -> dict[str, Any]:
    """A route's `openapi_extra`, for a JSON body of any one of these shapes."""
    _request_shapes.update(shapes)
    options = [{"$ref": _REFERENCE.format(model=shape.__name__)} for shape in shapes]
    schema = options[0] if len(options) == 1 else {"anyOf": options}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def document(app: FastAPI) -> dict[str, Any]:
    if app.openapi_schema is None:
        described = get_openapi(
            title=app.title, version=app.version, description=app.description, routes=app.routes
        )
        _, requests = models_json_schema(
            [(shape, "validation") for shape in _request_shapes], ref_template=_REFERENCE
        )
        schemas = described["components"]["schemas"] | requests["$defs"]
        described["components"]["schemas"] = dict(sorted(schemas.items()))
        app.openapi_schema = described
    return app.openapi_schema
