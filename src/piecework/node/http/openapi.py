"""Describes the bodies that handlers read for themselves.

FastAPI would read a body whole, and before the session is checked. So handlers parse their own,
and name its models here for the OpenAPI document.
"""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from piecework.protocol.wire.base import Wire

_REFERENCE = "#/components/schemas/{model}"
_request_models: set[type[Wire]] = set()


def takes(*models: type[Wire]) -> dict[str, Any]:
    """Return a route's `openapi_extra`, for a JSON body of any one of these models."""
    _request_models.update(models)
    options = [{"$ref": _REFERENCE.format(model=model.__name__)} for model in models]
    schema = options[0] if len(options) == 1 else {"anyOf": options}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def document(app: FastAPI) -> dict[str, Any]:
    """Return the OpenAPI document, with the models that `takes` has named."""
    if app.openapi_schema is None:
        described = get_openapi(
            title=app.title, version=app.version, description=app.description, routes=app.routes
        )
        _, requests = models_json_schema(
            [(model, "validation") for model in _request_models], ref_template=_REFERENCE
        )
        schemas = described["components"]["schemas"] | requests["$defs"]
        described["components"]["schemas"] = dict(sorted(schemas.items()))
        app.openapi_schema = described
    return app.openapi_schema
