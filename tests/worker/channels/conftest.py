import aiohttp
import pytest

from tests.support.channel_worker import WorkerUnderTest
from tests.worker.channels.hand_client import Channel, HandSession


@pytest.fixture
async def worker(node, tmp_path, monkeypatch):
    """A worker that the test starts."""
    monkeypatch.setenv("PIECEWORK_CHANNEL_POLL_SECS", "0.1")
    under_test = WorkerUnderTest(node, tmp_path / "worker")
    yield under_test
    await under_test.kill()


@pytest.fixture
async def connect(worker):
    """Opens a session, and attaches its channel."""
    sessions = []

    async def open_session(channel, *, attach=True):
        sessions.append(await HandSession.open(http, worker, channel))
        if attach:
            assert (await sessions[-1].attach()).in_flight == 0
        return sessions[-1]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        yield open_session
        for session in sessions:
            await session.disconnect()


@pytest.fixture
async def channel(chain):
    return await Channel(chain).deposit()


@pytest.fixture
async def client(worker, connect, channel):
    """A session with a listening worker, on a channel that holds one token."""
    await worker.start(listen="127.0.0.1:0")
    return await connect(channel)
