import contextlib

import pytest

from piecework import AsyncClient
from tests.nodeapi.proxy import NodeProxy


@pytest.fixture
async def wire(node):
    """Stands between every client and the node, and passes all on until it is told otherwise."""
    async with NodeProxy(node.url) as proxy:
        yield proxy


@pytest.fixture
async def new_client(node, wire):
    async with contextlib.AsyncExitStack() as clients:

        def make(deployment=node.deployment, **options):
            client = AsyncClient(deployment, node_url=wire.url, **options)
            clients.push_async_callback(client.close)
            return client

        yield make


@pytest.fixture
def client(new_client):
    return new_client()
