"""Simulates a call in the pending block."""

from collections.abc import Mapping

from piecework.chain.abi.calls import Call
from piecework.chain.errors import RpcError
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.clock import time_override
from piecework.protocol.ids import from_hex


async def simulate(rpc: Rpc, call: Call, sender: str, gas: int | None = None) -> bytes:
    """Return what `call` would return in the next block. Raises Reverted."""
    request = call.as_request(sender) | ({} if gas is None else {"gas": hex(gas)})
    return from_hex(await in_next_block(rpc, "eth_call", request))


async def in_next_block(
    rpc: Rpc, method: str, request: Mapping[str, str], *overrides: object
) -> str:
    """Run `request` in the pending block, since an idle chain's latest may be hours old."""
    in_pending = overrides
    if method == "eth_call" and not overrides and (time := time_override(rpc)):
        in_pending = ({}, {"time": hex(time)})
    try:
        return str(await rpc.call(method, request, "pending", *in_pending))
    except RpcError as error:
        if error.code != -32602 and "pending" not in error.message.lower():
            raise
    return str(await rpc.call(method, request, "latest", *overrides))
