"""Signs the provider's claims and refunds, and gets them on chain."""

import asyncio
from collections.abc import Sequence

from piecework.chain.registries.reader import RegistryReader
from piecework.chain.settings import ChainSettings
from piecework.chain.tx.sender import Sender
from piecework.nodeapi import NodeClient, OutcomeUnknown
from piecework.protocol.wire.channels import (
    ChannelClaim,
    ChannelClaimOp,
    ChannelOp,
    ChannelRefundOp,
    ClaimRow,
)
from piecework.protocol.wire.ops import Relayed
from piecework.worker.channels.account import ChannelAccount
from piecework.worker.channels.ledger import Ledger

# A connection can die silently, and a withdrawal's delay may be running meanwhile.
RELAY_SECS = 120


class ChannelTransactions:
    def __init__(
        self, node: NodeClient, registry: RegistryReader, ledger: Ledger, settings: ChainSettings
    ) -> None:
        self._node = node
        self._registry = registry
        self._ledger = ledger
        self._settings = settings
        self._own_key = asyncio.Lock()

    @property
    def gas_fee(self) -> int:
        return self._node.info.fees.gas_fee

    async def relay(self, op: ChannelOp) -> str:
        """Have the node send `op`, and return the transaction's hash."""
        try:
            async with asyncio.timeout(RELAY_SECS):
                return self._node.parse(Relayed, await self._node.relay(op)).tx_hash
        except TimeoutError:
            raise OutcomeUnknown(f"The node did not answer in {RELAY_SECS} s.") from None

    async def claim(self, accounts: Sequence[ChannelAccount]) -> str:
        """Claim from channels that share a receiver."""
        claim = await self._signed_claim(accounts)
        return await self.relay(ChannelClaimOp(rows=claim.rows, signature=claim.signature))

    async def claim_without_node(self, account: ChannelAccount) -> None:
        """Claim with the operator's own native currency. Raises if it has none."""
        claim, registry = await self._signed_claim([account]), self._registry
        rows = [((row.config.values, row.ceiling), row.signature, row.total) for row in claim.rows]
        call = self._ledger.contracts.escrow.call("claimWithSignature", rows, claim.signature)
        chain_id, policy = registry.deployment.chain_id, self._settings.policy()
        async with (
            self._own_key,
            Sender.one_shot(registry.rpc, self._node.wallet, chain_id, policy) as sender,
        ):
            await sender.send(call)

    async def refund(self, account: ChannelAccount, amount: int, nonce: int) -> str:
        """Claim what a channel owes and refund `amount`, in one transaction."""
        digest = self._ledger.domains.refund(account.id, nonce, amount)
        op = ChannelRefundOp(
            config=account.config,
            amount=amount,
            nonce=nonce,
            signature=self._node.wallet.sign(digest),
            claim=await self._signed_claim([account]) if account.unclaimed else None,
        )
        return await self.relay(op)

    async def _signed_claim(self, accounts: Sequence[ChannelAccount]) -> ChannelClaim:
        rows, entries = [], []
        for account in accounts:
            assert account.voucher is not None, "nothing is unclaimed without a voucher"
            ceiling, signature = account.voucher.ceiling, account.voucher.signature
            total = account.claimable
            rows.append(
                ClaimRow(config=account.config, ceiling=ceiling, signature=signature, total=total)
            )
            entries.append((account.id, ceiling, total))
        for written in [self._ledger.store.publish(account) for account in accounts]:
            await written.wait()
        digest = self._ledger.domains.claim_batch(entries)
        return ChannelClaim(rows=rows, signature=self._node.wallet.sign(digest))
