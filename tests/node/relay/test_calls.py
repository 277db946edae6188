"""How operations become a batch's lines."""

import pytest

from piecework.chain.registries.contracts import Contracts
from piecework.node.relay.calls import call_for
from piecework.node.relay.outbox_queries import Operation

SIG = bytes(range(65))


@pytest.mark.parametrize(
    ("sig", "sent"),
    [
        (SIG, (64, SIG[:32], SIG[32:64])),
        (SIG[:64], (0, bytes(32), bytes(32))),
        (SIG + b"\0", (0, bytes(32), bytes(32))),
    ],
    ids=["65 bytes", "64 bytes", "66 bytes"],
)
async def test_only_a_signature_of_65_bytes_reaches_a_batch(chain, sig, sent):
    contracts = Contracts(chain.rpc, chain.deployment)
    call = call_for(contracts, [Operation("claim", (bytes(32), 1, sig))] * 2)
    assert call == contracts.job_registry.call("claimMany", [(bytes(32), 1, sent)] * 2)
