import pytest

from tests.client.batch.files import Desk


@pytest.fixture
def desk(node, tmp_path, monkeypatch):
    # A scripted provider polls once, and must stay live however slow the machine is.
    monkeypatch.setattr("piecework.node.market.leases.LIVE_SECS", 3600)
    return Desk(node, tmp_path)
