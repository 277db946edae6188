"""Writing an answer."""

from typing import Any

from fastapi import Response
from pydantic_core import to_json

from piecework.node.app import Node
from piecework.node.errors import ApiError, problem_in
from piecework.node.http.requests import MIB, Page
from piecework.protocol.wire.base import Wire
from piecework.protocol.wire.ops import OpRefused

MAX_PAGE_BYTES = 4 * MIB


def body_of(node: Node, shape: Wire) -> dict[str, Any]:
    return shape.to_wire(node.decimals, exclude_none=isinstance(shape, OpRefused))


def answer(node: Node, shape: Wire, status: int = 200) -> Response:
    return json_response(body_of(node, shape), status)


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body, inf_nan_mode="null"), status, headers, "application/json")


def listing(node: Node, shape: Wire, field: str, page: Page) -> Response:
    """A page of `shape.<field>`, cut short if it would be too large, but never to nothing."""
    body = body_of(node, shape)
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


def count_refusal(node: Node, refused: ApiError) -> None:
    if refused.status in (408, 413, 429, 503):
        problem = problem_in(refused)
        node.limits.refusals[problem.code or problem.type] += 1
