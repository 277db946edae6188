import os

import pytest

from piecework.worker import ModelUnavailable, fetch_model
from tests.worker.servers import ModelServer


@pytest.fixture(scope="session")
def model_files():
    try:
        return fetch_model()
    except ModelUnavailable as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))


@pytest.fixture
async def model_server():
    async with ModelServer() as server:
        yield server
