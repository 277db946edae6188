import pytest

from tests.ops.site import CHAIN_ID, Site


@pytest.fixture(autouse=True)
def _quick_keystores(monkeypatch):
    monkeypatch.setattr("piecework.keys.keystore.SCRYPT_COST", 2)


@pytest.fixture
async def site(chain, tmp_path, monkeypatch, capsys):
    """The test chain under a public chain's id, with a deployer's key in the environment."""
    site = Site(chain, tmp_path, monkeypatch, capsys)
    development = chain.deployment.chain_id
    await chain.rpc.call("anvil_setChainId", CHAIN_ID)
    try:
        await site.open()
        yield site
    finally:
        await chain.rpc.call("anvil_setChainId", development)
