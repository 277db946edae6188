"""What it costs to keep batches until they are final, which on a busy node is very many."""

import gc
import weakref

import pytest

from piecework.node.relay import outbox_queries
from tests.node.relay.test_reorgs import UNTIL_FINAL
from tests.support import eventually
from tests.support.writes import WritePath


@pytest.fixture
async def watched_job(node, customer, provider, monkeypatch):
    monkeypatch.setenv("PIECEWORK_CONFIRMATIONS", "1")
    await node.restart()
    return await customer.post()


@pytest.mark.both_databases
async def test_watched_batches_are_searched_without_being_decoded(node, watched_job, monkeypatch):
    cid, read = (await node.job(watched_job))["task_cid"], WritePath(node).database.read
    monkeypatch.delattr(outbox_queries, "entry_of")

    for field, named in (("job_id", watched_job), ("blob", cid)):
        asked = {named, named[:-1]}
        assert await read(outbox_queries.named_by_unconfirmed, field, asked) == {named}


async def test_a_batch_that_an_earlier_term_left_is_freed_once_it_is_final(
    node, chain, watched_job, monkeypatch
):
    def entry_of(row, decode=outbox_queries.entry_of):
        loaded.add((entry := decode(row)).operation)
        return entry

    def is_freed():
        gc.collect()
        return not loaded

    loaded = weakref.WeakSet()
    monkeypatch.setattr(outbox_queries, "entry_of", entry_of)
    await node.restart()
    await eventually(lambda: len(loaded) > 0)

    await chain.mine(UNTIL_FINAL)
    await eventually(is_freed, timeout=30)
