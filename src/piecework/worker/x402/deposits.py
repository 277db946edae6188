"""Checks a stock client's deposit, and has the node submit it at the provider's expense."""

from piecework.chain.registries.reader import RegistryReader
from piecework.keys.wallet import Wallet, signer_of
from piecework.protocol.channels.signing import CANONICAL_COLLECTOR, ChannelConfig, collector_nonce
from piecework.protocol.ids import from_hex
from piecework.protocol.wire.channels import ChannelSponsoredDepositOp
from piecework.runtime.limits import TokenBucket
from piecework.worker.backends.base import Refusal
from piecework.worker.channels.transactions import ChannelTransactions
from piecework.worker.x402.errors import reading_chain
from piecework.worker.x402.offers import StockTerms
from piecework.worker.x402.wire import PaymentRejected, StockDeposit

# A deposit that reverts costs its sender nothing, and must not use up our share of the node.
DEPOSITS_A_SECOND, DEPOSIT_BURST = 5, 100


class DepositSponsor:
    def __init__(
        self, registry: RegistryReader, transactions: ChannelTransactions, operator: Wallet
    ) -> None:
        self._registry = registry
        self._transactions = transactions
        self._operator = operator
        self._rate = TokenBucket(DEPOSITS_A_SECOND, DEPOSIT_BURST)

    async def check(
        self, terms: StockTerms, config: ChannelConfig, deposit: StockDeposit, now: int
    ) -> None:
        """Raise `PaymentRejected` for a deposit that is too small, expired or forged."""
        signed = deposit.authorization.erc3009
        if deposit.amount < terms.min_deposit:
            raise PaymentRejected(
                "deposit_below_min_deposit",
                f"The least deposit is {terms.min_deposit}. Raise the client's cap on one payment.",
            )
        if signed.valid_after >= now:
            raise PaymentRejected("payload_authorization_valid_after", "It is not valid yet.")
        if signed.valid_before <= now:
            raise PaymentRejected(
                "payload_authorization_valid_before", f"It has expired: the chain's time is {now}."
            )
        nonce = collector_nonce(terms.channels.channel_id(config), from_hex(signed.salt))
        digest = terms.token.authorization(
            config.payer,
            CANONICAL_COLLECTOR,
            deposit.amount,
            signed.valid_before,
            nonce,
            signed.valid_after,
        )
        if signer_of(digest, from_hex(signed.signature)) == config.payer:
            return
        # The token itself asks a payer that has code.
        with reading_chain():
            code = await self._registry.rpc.call("eth_getCode", config.payer, "latest")
        if code == "0x":
            raise PaymentRejected(
                "receive_authorization_signature", "The payer did not sign the deposit."
            )

    async def submit(self, terms: StockTerms, config: ChannelConfig, deposit: StockDeposit) -> str:
        """Return the hash of the mined deposit."""
        if await self._registry.contracts.usdc.read("balanceOf", config.payer) < deposit.amount:
            raise PaymentRejected(
                "insufficient_balance", f"The payer holds less than the deposit, {deposit.amount}."
            )
        data = deposit.authorization.erc3009.collector_data
        return await self._relay(terms, config, deposit.amount, data)

    async def register(self, terms: StockTerms, config: ChannelConfig) -> str:
        """Pay the gas fee of a channel that was funded at the escrow, so its claims are relayed."""
        return await self._relay(terms, config, 0, b"")

    async def _relay(
        self, terms: StockTerms, config: ChannelConfig, amount: int, data: bytes
    ) -> str:
        if not self._rate.take():
            raise Refusal("busy", "The provider has too many deposits to submit. Try again.")
        channels, fees = terms.channels, terms.fees
        digest = channels.sponsor_deposit(channels.channel_id(config), amount, fees.gas_fee, data)
        op = ChannelSponsoredDepositOp(
            provider_id=terms.provider.provider_id,
            fee_bps=fees.fee_bps,
            config=config,
            amount=amount,
            gas_fee=fees.gas_fee,
            collector_data=data,
            signature=self._operator.sign(digest),
        )
        return await self._transactions.relay(op)
