"""Puts the channel contracts on the development chain, at the addresses that stock clients use."""

from piecework.chain.abi.calls import creation
from piecework.chain.deployment import ChannelAddresses
from piecework.chain.tx.sender import Sender
from piecework.ops.deploy.steps import deploy_channels
from piecework.protocol.channels.signing import CANONICAL_COLLECTOR, CANONICAL_ESCROW


async def add_channels(sender: Sender, job_registry: str) -> ChannelAddresses:
    placed = {
        CANONICAL_ESCROW: creation("ChannelEscrow"),
        CANONICAL_COLLECTOR: creation("ChannelCollector", CANONICAL_ESCROW),
    }
    for address, call in placed.items():
        code = await sender.rpc.call("eth_call", call.as_request(sender.address), "latest")
        await sender.rpc.call("anvil_setCode", address, code)
    return await deploy_channels(sender, job_registry)
