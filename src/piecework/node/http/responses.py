"""Writing an answer."""

from typing import Any

from fastapi import Response

from piecework.node.app import Node
from piecework.node.errors import ApiError
from piecework.node.http.codec import json_response as json_response
from piecework.node.http.paging import Page
from piecework.protocol.wire.base import Wire


def body_of(node: Node, shape: Wire) -> dict[str, Any]:
    return node.codec.body(shape)


def answer(node: Node, shape: Wire, status: int = 200) -> Response:
    return node.codec.response(shape, status)


def listing(node: Node, shape: Wire, field: str, page: Page) -> Response:
    return node.codec.listing(shape, field, page)


def count_refusal(node: Node, refused: ApiError) -> None:
    node.limits.count_rejection(refused)
