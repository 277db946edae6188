import logging

import pytest

from tests.keeper.scene import Scene


@pytest.fixture
async def scene(chain, tmp_path, caplog):
    caplog.set_level(logging.INFO, "piecework.keeper")
    return await Scene(chain, tmp_path, caplog).open()
