import contextlib

import pytest

from piecework.chain.logs.follower import Follower
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.failover import FailoverTiming
from tests.chain.logs.following import ListSink
from tests.support import running
from tests.support.proxy import FaultyProxy
from tests.support.sending import Sending


@pytest.fixture
def sending(chain, proxy):
    return Sending(chain, proxy)


@pytest.fixture
async def second_proxy(chain):
    async with FaultyProxy(chain.deployment.rpc_url) as proxy:
        yield proxy


@pytest.fixture
def sink():
    return ListSink()


@pytest.fixture
def follow(chain, proxy):
    @contextlib.asynccontextmanager
    async def follow(sink, url=proxy.url, **options):
        options = {"start_block": chain.deployment.deployed_block, "poll_interval": 0.01} | options
        async with Rpc(url, timing=FailoverTiming(check_every=0.05, probe_timeout=30)) as rpc:
            follower = Follower(rpc, chain.contracts.log_filter, sink, **options)
            async with running(follower.run()):
                yield follower

    return follow


@pytest.fixture
def fresh_sync(chain, follow):
    async def fresh_sync():
        async with follow(sink := ListSink(), chain.deployment.rpc_url) as follower:
            await follower.catch_up()
        return sink.events

    return fresh_sync
