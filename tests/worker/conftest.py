import pytest

from tests.support.commands import require_model
from tests.worker.market import Market
from tests.worker.servers import ModelServer, NodeProxy


@pytest.fixture(scope="session")
def model_files():
    return require_model()


@pytest.fixture
async def model_server():
    async with ModelServer() as server:
        yield server


@pytest.fixture
async def market(node, tmp_path):
    async with NodeProxy(node.url) as proxy:
        market = Market(node, proxy, tmp_path / "worker")
        async with market.client:
            yield market
