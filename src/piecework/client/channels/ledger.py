"""Reads channels, providers and fees: from the chain, or from a node that is trusted alone."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from piecework.chain.errors import ChainUnreachable, DeploymentError, RateLimited, RpcError
from piecework.chain.logs.filter import LogFilter
from piecework.chain.registries.channels import ChannelContracts, ChannelState
from piecework.chain.rpc.blocks import get_header, head_height
from piecework.chain.rpc.contract import Contract
from piecework.client.channels.store import ChannelRecord
from piecework.client.channels.usage_log import DepositFee
from piecework.client.orders import checked_fees
from piecework.client.verification import NodeVerifier
from piecework.nodeapi import NodeClient, NotFound
from piecework.nodeapi.channels import get_channel, list_channels
from piecework.protocol.channels.signing import ChannelConfig, ChannelDomains
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import from_hex, to_hex
from piecework.protocol.money import Fees
from piecework.protocol.wire.discovery import Balances, OneProvider, PublishedAsk
from piecework.runtime.tasks import all_of

_NO_CONTRACTS = "This deployment has no payment channels. `piecework deploy` adds their contracts."
_NARROWEST_LOG_SPAN = 8
_MAX_TOPICS = 500


class Rates(NamedTuple):
    rate_in: int
    rate_out: int


def has_exit(state: ChannelState) -> bool:
    """Return whether a channel was ever refunded, or its payer has begun to take it back."""
    return bool(state.closable_at or state.withdraw_initiated_at or state.refund_nonce)


class NodeLedger:
    """The node's word, for a client that has no deployment."""

    def __init__(self, node: NodeClient) -> None:
        self._node = node

    @property
    def has_channels(self) -> bool:
        return self._node.info.channels is not None

    @property
    def domains(self) -> ChannelDomains:
        if (addresses := self._node.info.channels) is None:
            raise InvalidInput(_NO_CONTRACTS)
        return addresses.domains(self._node.info.chain_id)

    async def now(self) -> int:
        return (await self._node.refresh()).now

    async def fees(self) -> Fees:
        info = await self._node.refresh()
        return checked_fees(info.fee_bps, info.gas_fee)

    async def wallet_balance(self, address: str) -> int:
        return (await self._node.get(f"/evm/balances/{address}", Balances)).wallet

    async def operator_of(self, provider_id: int) -> str:
        return (await self._node.get(f"/evm/providers/{provider_id}", OneProvider)).operator

    async def rates_of(self, ask: PublishedAsk) -> Rates | None:
        """Return the rates of an ask, or None if its provider may not serve it."""
        return Rates(ask.rate_in, ask.rate_out)

    async def payout_of(self, provider_id: int, fee_bps: int) -> str:
        return self.domains.payout_of(provider_id, fee_bps)

    async def state_of(self, channel_id: str) -> ChannelState:
        try:
            channel = await get_channel(self._node, channel_id)
        except NotFound:
            return ChannelState(0, 0, 0, 0, 0, 0, 0)
        withdrawal = (channel.withdraw_amount, channel.withdrawable_at or 0)
        closable_at = channel.closable_at or 0
        return ChannelState(channel.balance, channel.total_claimed, *withdrawal, 0, 1, closable_at)

    async def states_of(self, channel_ids: list[str]) -> dict[str, ChannelState]:
        return dict(zip(channel_ids, await all_of(map(self.state_of, channel_ids)), strict=True))

    async def claimed_vouchers(self, record: ChannelRecord) -> list[tuple[int, bytes]]:
        """Return the unverified ceilings and signatures in a channel's last claim, if known."""
        return []

    async def new_channel(
        self, payer: str, provider_id: int, fee_bps: int, withdraw_delay: int
    ) -> ChannelRecord:
        """Return an unfunded channel with a new salt, whose vouchers this wallet signs."""
        payout = await self.payout_of(provider_id, fee_bps)
        if payout != self.domains.payout_of(provider_id, fee_bps):
            raise DeploymentError("The deployment's channel router has another payout contract.")
        config = ChannelConfig(
            payer=payer,
            payer_authorizer=self._node.wallet.address,
            receiver=payout,
            receiver_authorizer=payout,
            token=self._node.info.contracts.usdc,
            withdraw_delay=withdraw_delay,
            salt=to_hex(secrets.token_bytes(32)),
        )
        return ChannelRecord(self.domains.channel_id(config), provider_id, fee_bps, config)

    async def indexed_channels(self, key: str) -> list[ChannelRecord]:
        """Return the channels that the node lists with `key` as their payer or authorizer."""
        lists = await all_of(
            [list_channels(self._node, payer=key), list_channels(self._node, authorizer=key)]
        )
        domains = self.domains
        return [
            ChannelRecord(domains.channel_id(c.config), c.provider_id, c.fee_bps, c.config)
            for c in (*lists[0], *lists[1])
            if key in (c.config.payer, c.config.payer_authorizer)
            and 0 < c.provider_id < 2**32
            and 0 <= c.fee_bps < 2**16
            and c.config.receiver == domains.payout_of(c.provider_id, c.fee_bps)
            and c.config.receiver_authorizer == c.config.receiver
        ]


class ChainLedger(NodeLedger):
    """The chain's word, through the client's own RPC endpoint."""

    def __init__(self, node: NodeClient, verifier: NodeVerifier) -> None:
        super().__init__(node)
        self._reader = verifier.reader
        self._contracts = verifier.contracts

    @property
    def has_channels(self) -> bool:
        return self._contracts.channels is not None

    @property
    def contracts(self) -> ChannelContracts:
        if self._contracts.channels is None:
            raise InvalidInput(_NO_CONTRACTS)
        return self._contracts.channels

    @property
    def domains(self) -> ChannelDomains:
        return self.contracts.domains

    async def now(self) -> int:
        # On an idle chain the latest block may be long past.
        return (await get_header(self._reader.rpc, "pending")).timestamp

    async def fees(self) -> Fees:
        return Fees(*await all_of(map(self._contracts.job_registry.read, ("feeBps", "gasFee"))))

    async def wallet_balance(self, address: str) -> int:
        return int(await self._contracts.usdc.read("balanceOf", address))

    async def operator_of(self, provider_id: int) -> str:
        return str(await self._contracts.provider_registry.read("operatorOf", provider_id))

    async def rates_of(self, ask: PublishedAsk) -> Rates | None:
        providers, asks = self._contracts.provider_registry, self._contracts.ask_registry
        listed, allowed, quote = await all_of(
            [
                providers.read("isListed", ask.provider_id),
                providers.read("modelAllowed", ask.provider_id, ask.model_id),
                asks.read("getQuote", ask.provider_id, ask.model_id, ask.sla),
            ]
        )
        return Rates(*quote) if listed and allowed and any(quote) else None

    async def payout_of(self, provider_id: int, fee_bps: int) -> str:
        return str(await self.contracts.router.read("payoutOf", provider_id, fee_bps))

    async def state_of(self, channel_id: str) -> ChannelState:
        return (await self.states_of([channel_id]))[channel_id]

    async def states_of(self, channel_ids: list[str]) -> dict[str, ChannelState]:
        return await self.contracts.read_states(channel_ids)

    async def logged_channels(self, key: str) -> list[ChannelRecord]:
        """Return the channels with `key` as their payer or authorizer, from the router's logs."""
        router = self.contracts.router
        funded, word = router.topic("ChannelFunded"), to_hex(from_hex(key).rjust(32, b"\0"))
        logs = await self._logs(router, [funded, None, word])
        logs += await self._logs(router, [funded, None, None, word])
        records = []
        for event in filter(None, map(LogFilter([router]).decode, logs)):
            provider_id, fee_bps, (*terms, salt), *_ = event.args["deposit"]
            values = zip(ChannelConfig.model_fields, (*terms, to_hex(salt)), strict=True)
            config = ChannelConfig(**dict(values))
            channel_id = self.domains.channel_id(config)
            records.append(ChannelRecord(channel_id, provider_id, fee_bps, config))
        return records

    async def claimed_vouchers(self, record: ChannelRecord) -> list[tuple[int, bytes]]:
        escrow = self.contracts.escrow
        if not (logs := await self._logs(escrow, [escrow.topic("Claimed"), record.id])):
            return []
        claim = await self._reader.rpc.call("eth_getTransactionByHash", logs[-1]["transactionHash"])
        # Whatever call wraps it, a claim's row has the channel's salt, the ceiling, three more
        # words and the voucher's signature.
        rows = from_hex(claim["input"]).split(from_hex(record.config.salt))[1:] if claim else []
        return [(int.from_bytes(row[16:32]), row[128:193]) for row in rows]

    async def confirmed_block(self) -> int:
        return await self._reader.finality.height()

    async def deposit_fees(self, channel_ids: list[str], first: int = 0) -> list[DepositFee]:
        """Return the gas fee of each deposit into these channels, from the router's logs."""
        router, fees = self.contracts.router, []
        for start in range(0, len(channel_ids), _MAX_TOPICS):
            topics = [router.topic("ChannelFunded"), channel_ids[start : start + _MAX_TOPICS]]
            for log in await self._logs(router, topics, first):
                if event := LogFilter([router]).decode(log):
                    provider_id, *_, gas_fee = event.args["deposit"]
                    block = int(log["blockNumber"], 16)
                    paid_at = (await get_header(self._reader.rpc, block)).timestamp
                    fees.append(DepositFee(log["topics"][1], provider_id, gas_fee, block, paid_at))
        return fees

    async def _logs(
        self, contract: Contract, topics: Sequence[Sequence[str] | None], first: int = 0
    ) -> list[Any]:
        """Read a contract's logs from block `first`, in ranges as wide as the endpoint allows."""
        rpc, first = self._reader.rpc, max(first, self._reader.deployment.deployed_block)
        head = await head_height(rpc)
        query = {"address": contract.address, "topics": topics}
        span, logs = head - first + 1, []
        while first <= head:
            blocks = {"fromBlock": hex(first), "toBlock": hex(min(head, first + span - 1))}
            try:
                logs += await rpc.call("eth_getLogs", query | blocks)
                first += span
            except (RpcError, ChainUnreachable) as error:
                if isinstance(error, RateLimited) or span <= _NARROWEST_LOG_SPAN:
                    raise
                span //= 2
        return logs
