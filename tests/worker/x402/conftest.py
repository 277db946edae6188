import httpx
import pytest

from tests.support.channel_worker import WorkerUnderTest


@pytest.fixture
async def seller(node, tmp_path, monkeypatch):
    """A listening worker that serves `chat` at rates of 1 and 2."""
    monkeypatch.setenv("PIECEWORK_CHANNEL_POLL_SECS", "0.2")
    monkeypatch.setenv("no_proxy", "*")
    under_test = WorkerUnderTest(node, tmp_path / "worker")
    await under_test.start(listen="127.0.0.1:0")
    yield under_test
    await under_test.kill()


@pytest.fixture
async def http():
    async with httpx.AsyncClient(verify=False, trust_env=False, timeout=60) as client:
        yield client
