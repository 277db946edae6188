import pytest

from piecework import AsyncAutomations
from piecework.node.dashboard import limits, sources
from tests.support.contracts import deploy


@pytest.fixture(autouse=True)
def _patient_with_a_slow_machine(monkeypatch):
    for module, name in [
        (limits, "CHAIN_WAIT_SECS"),
        (limits, "RPC_TIMEOUT_SECS"),
        (limits, "READ_TIMEOUT_SECS"),
        (sources, "CHAIN_WAIT_SECS"),
        (sources, "SUMMARY_WAIT_SECS"),
    ]:
        monkeypatch.setattr(module, name, 60)


@pytest.fixture
async def owner(node):
    async with AsyncAutomations(node.deployment) as client:
        yield client


@pytest.fixture
async def counter(chain):
    return await deploy(chain, "Counter")
