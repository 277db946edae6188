"""VORQ's published packages, unmodified, and ours, each behind the same few methods."""

import os

import pytest

from tests.vorq.clients import OurClient, TheirClient
from tests.vorq.workers import EchoServer, our_worker, their_worker


@pytest.fixture(autouse=True)
def _on_loopback_alone(node, monkeypatch):
    """Their defaults are remote hosts."""
    for name in list(os.environ):
        if name.startswith(("VORQ", "SENTRY_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("VORQ_PIN_GATEWAY", node.url)


@pytest.fixture
async def model():
    async with EchoServer() as server:
        yield server


@pytest.fixture(params=[their_worker, our_worker])
async def worker(request, node, model, tmp_path):
    async with request.param(node, model, tmp_path):
        yield


@pytest.fixture(params=[TheirClient, OurClient], ids=["their_client", "our_client"])
async def client(request, node, tmp_path):
    client = request.param(node, tmp_path)
    async with client.sdk:
        yield client


@pytest.fixture
async def theirs(node, tmp_path):
    client = TheirClient(node, tmp_path)
    async with client.sdk:
        yield client
