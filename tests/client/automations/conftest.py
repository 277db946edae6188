import contextlib

import pytest

from piecework import AsyncAutomations
from tests.cli.invoke import Cli
from tests.client.automations.world import World


@pytest.fixture
def reports():
    """What the clients have reported: warnings, and transactions as they are sent."""
    return []


@pytest.fixture
async def new_client(chain, reports):
    async with contextlib.AsyncExitStack() as clients:

        def make(deployment=chain.deployment, **options):
            client = AsyncAutomations(deployment, report=reports.append, **options)
            clients.push_async_callback(client.close)
            return client

        yield make


@pytest.fixture
def owner(new_client):
    return new_client()


@pytest.fixture
def keeper(new_client, chain):
    """Another wallet, which runs automations with `execute`."""
    return new_client(key=chain.wallet("keeper"))


@pytest.fixture
def world(chain):
    return World(chain)


@pytest.fixture
def cli(chain, tmp_path, monkeypatch, capsys):
    return Cli(chain.deployment, tmp_path, monkeypatch, capsys)
