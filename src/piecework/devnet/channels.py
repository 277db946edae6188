"""Puts the channel contracts on the development chain, at the addresses that stock clients use."""

from piecework.chain.abi.calls import creation
from piecework.chain.deployment import ChannelAddresses
from piecework.chain.tx.sender import Sender
from piecework.ops.deploy.steps import deploy_contract
from piecework.protocol.channels.signing import CANONICAL_COLLECTOR, CANONICAL_ESCROW


async def add_channels(sender: Sender, job_registry: str) -> ChannelAddresses:
    escrow, collector = CANONICAL_ESCROW, CANONICAL_COLLECTOR
    placed = {escrow: creation("ChannelEscrow"), collector: creation("ChannelCollector", escrow)}
    for address, call in placed.items():
        code = await sender.rpc.call("eth_call", call.as_request(sender.address), "latest")
        await sender.rpc.call("anvil_setCode", address, code)
    payout = await deploy_contract(sender, "ChannelPayout", escrow, job_registry)
    router = await deploy_contract(sender, "ChannelRouter", escrow, collector, payout, job_registry)
    return ChannelAddresses(escrow=escrow, collector=collector, router=router, payout_code=payout)
