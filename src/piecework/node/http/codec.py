"""Converts between JSON bodies and wire models, whose amounts are in the token's decimals."""

from typing import Any, TypeVar

from fastapi import Response
from pydantic import ValidationError
from pydantic_core import to_json

from piecework.node.errors import bad_field
from piecework.node.http.paging import Page
from piecework.protocol.wire.base import Wire
from piecework.protocol.wire.ops import OpRefused

W = TypeVar("W", bound=Wire)

MAX_PAGE_BYTES = 4 * 2**20


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body, inf_nan_mode="null"), status, headers, "application/json")


class Codec:
    """Parses and writes wire models for one token."""

    def __init__(self, decimals: int) -> None:
        self.decimals = decimals

    def parse(self, model: type[W], body: dict[str, Any], codes: dict[str, str] | None = None) -> W:
        """Validate `body`, or raise a 400. `codes` has the error codes of particular fields."""
        try:
            return model.from_wire(body, self.decimals)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            raise bad_field(fault, code=(codes or {}).get(str(fault["loc"][0]))) from None

    def body(self, value: Wire) -> dict[str, Any]:
        return value.to_wire(self.decimals, exclude_none=isinstance(value, OpRefused))

    def response(self, value: Wire, status: int = 200) -> Response:
        return json_response(self.body(value), status)

    def listing(self, value: Wire, field: str, page: Page) -> Response:
        """Return a page of `value.<field>`, truncated if too large, but never to nothing."""
        body = self.body(value)
        headers = {"x-vorq-page-truncated": "false"}
        size = 0
        for kept, item in enumerate(body[field]):
            size += len(to_json(item)) + 1
            if kept and size > MAX_PAGE_BYTES:
                body[field] = body[field][:kept]
                next_offset = str(page.offset + kept)
                headers = {"x-vorq-page-truncated": "true", "x-vorq-next-offset": next_offset}
                break
        return json_response(body, headers=headers)
