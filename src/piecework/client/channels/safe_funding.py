"""The calls with which a Safe funds a channel for a session key."""

from contextlib import AsyncExitStack
from typing import NamedTuple

from piecework.chain.abi.calls import Call
from piecework.client.channels.ledger import ChainLedger, has_exit
from piecework.client.channels.store import ChannelRecord
from piecework.client.errors import NoProvider
from piecework.client.inputs import Tokens, atomic, whole_number
from piecework.client.settings import ClientConfig
from piecework.client.verification import NodeVerifier
from piecework.nodeapi import NodeClient
from piecework.protocol.errors import InvalidInput
from piecework.protocol.wire.discovery import OneProvider


class SafeFunding(NamedTuple):
    channel_id: str
    calls: list[Call]
    """The approval and the deposit."""
    amount: int
    gas_fee: int
    decimals: int
    chain_id: int
    now: int


async def plan_safe_funding(
    config: ClientConfig, provider_id: int, amount: Tokens, *, new: bool = False
) -> SafeFunding:
    """Plan a deposit by `config.channel_payer` into the key's open channel, or else a new one."""
    safe, key = config.channel_payer, config.wallet.address
    if config.deployment is None or safe == key:
        raise InvalidInput("Name the Safe that pays, with --safe or PIECEWORK_CHANNEL_PAYER.")
    whole_number(provider_id, "The provider's id", 1)
    async with AsyncExitStack() as stack:
        node = await stack.enter_async_context(NodeClient(config.node_url, config.wallet))
        verifier = NodeVerifier(config.deployment, config.policy.confirmations, config.patience)
        stack.push_async_callback(verifier.close)
        await verifier.check_node(info := await node.connect())
        ledger = ChainLedger(node, verifier)
        if not 0 < (deposit := atomic(amount, info.decimals, "the amount")) < 2**127:
            raise InvalidInput("The amount must be more than zero, and fit in a channel.")

        fees = await ledger.fees()
        record = None if new else await _open_channel(ledger, safe, key, provider_id)
        if record is None:
            offer = (await node.get(f"/evm/providers/{provider_id}", OneProvider)).channels
            if offer is None or offer.withdraw_delay > config.channels.channel_max_withdraw_delay:
                raise NoProvider(
                    f"Provider {provider_id} offers no channel, or only with a longer delay than "
                    "PIECEWORK_CHANNEL_MAX_WITHDRAW_DELAY."
                )
            record = await ledger.new_channel(safe, provider_id, fees.fee_bps, offer.withdraw_delay)
        router = ledger.contracts.router
        terms = (provider_id, record.fee_bps, record.config.values, deposit, fees.gas_fee)
        approval = verifier.contracts.usdc.call("approve", router.address, deposit + fees.gas_fee)
        calls = [approval, router.call("deposit", terms)]
        chain = (info.decimals, info.chain_id, await ledger.now())
        return SafeFunding(record.id, calls, deposit, fees.gas_fee, *chain)


async def _open_channel(
    ledger: ChainLedger, safe: str, key: str, provider_id: int
) -> ChannelRecord | None:
    for record in await ledger.indexed_channels(key):
        parties = (record.config.payer, record.config.payer_authorizer, record.provider_id)
        if parties == (safe, key, provider_id):
            state = await ledger.state_of(record.id)
            if state.unclaimed and not has_exit(state):
                return record
    return None
