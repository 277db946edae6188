"""An order that the node's operator can read is made only when it is asked for."""

import pytest

from piecework import AsyncClient
from piecework.nodeapi import NodeError
from piecework.protocol.errors import InvalidInput
from tests.cli.invoke import Cli


async def test_only_an_order_that_is_asked_to_be_open_is_sealed_to_the_node(node, provider):
    async with AsyncClient(node.deployment) as client:
        for options in ({}, {"open_order": False}, {"open_order": "no"}):
            draft = await client.prepare("chat", "Hello", **options)
            assert (draft.order.designated, node.can_read(draft.container)) == (provider.id, False)

        draft = await client.prepare("chat", "Hello", open_order=True, rate_out="0.5")
        assert (draft.order.designated, node.can_read(draft.container)) == (0, True)
        assert (draft.order.rate_in, draft.order.rate_out) == (1_000_000, 500_000)

        with pytest.raises(InvalidInput, match="Only an open order has rates"):
            await client.prepare("chat", "Hello", rate_in="1")
        with pytest.raises(InvalidInput, match="for any provider"):
            await client.prepare("chat", "Hello", open_order=True, provider=provider.id)
        await node.restart(escrow=False)
        with pytest.raises(NodeError, match="escrow_unavailable"):
            await client.prepare("chat", "Hello", open_order=True, rate_in="1", rate_out="1")


async def test_the_command_says_who_can_read_an_open_order(node, tmp_path, monkeypatch, capsys):
    cli = Cli(node.deployment, tmp_path, monkeypatch, capsys)
    (tmp_path / "note.txt").write_text("Hello")
    submit = ("compute", "submit", tmp_path / "note.txt", "--model", "chat", "--no-wait")
    assert "No provider is serving" in await cli.error(*submit)

    outcome = await cli(*submit, "--open-order", "--rate-in", "0.1", "--rate-out", "0.2")
    assert "operator can read it" in outcome.err
    job = await node.job(outcome.out.strip())
    assert (job["designated"], job["rate_in"], job["rate_out"]) == (0, "0.1", "0.2")
