from contextlib import AbstractAsyncContextManager

from fastapi import Request

from piecework.node.app import Node
from piecework.node.limits import Caller, TieredLimit


async def caller_of(request: Request) -> Caller:
    node: Node = request.app.state.node
    return await node.callers.of_request(request)


def place_in(
    room: TieredLimit, request: Request, amount: int = 1
) -> AbstractAsyncContextManager[None]:
    node: Node = request.app.state.node
    return node.callers.hold(room, request, amount)


def reading_chain(node: Node, request: Request, calls: int) -> AbstractAsyncContextManager[Caller]:
    return node.callers.reading_chain(request, calls)
