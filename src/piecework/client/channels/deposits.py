"""Sizes, signs and relays a channel's deposits."""

from contextlib import suppress

from piecework.client.channels.ledger import NodeLedger
from piecework.client.channels.store import ChannelRecord
from piecework.client.errors import InsufficientFunds
from piecework.client.funds import SIGNATURE_LIFETIME
from piecework.client.retries import retry_deadline, waits
from piecework.nodeapi import (
    BadAnswer,
    NodeClient,
    OpRejected,
    OutcomeUnknown,
    is_transient,
    pause_asked_by,
)
from piecework.protocol.channels.signing import deposit_nonce
from piecework.protocol.errors import PieceworkError
from piecework.protocol.money import format_amount
from piecework.protocol.wire.channels import ChannelDepositOp

# How long a rejected deposit is looked for, since an earlier copy may have been mined.
_REJECTION_SECS = 2


class Depositor:
    def __init__(self, node: NodeClient, ledger: NodeLedger, patience: float) -> None:
        self.tx_hashes: list[str] = []
        self._node = node
        self._ledger = ledger
        self._patience = patience

    async def affordable(self, least: int, gas_fee: int) -> int:
        """Return the most that the wallet can deposit, or raise if that is below `least`."""
        address, decimals = self._node.wallet.address, self._node.info.decimals
        held = await self._ledger.wallet_balance(address)
        if held < least + gas_fee:
            raise InsufficientFunds(
                f"The wallet {address} holds {format_amount(held, decimals)}, and this call needs "
                f"a deposit of {format_amount(least, decimals)} and a gas fee of "
                f"{format_amount(gas_fee, decimals)}. Add tokens to it, or free those in other "
                "channels with `piecework channel close --all`."
            )
        return held - gas_fee

    async def deposit(self, record: ChannelRecord, funded: int, amount: int, gas_fee: int) -> int:
        """Add to a balance of `funded`, and return the new one."""
        op = await self._signed(record, funded, amount, gas_fee)
        waits.debug("Waiting for a deposit into the channel with provider %d.", record.provider_id)
        deadline, in_doubt = retry_deadline(self._patience), False
        while True:
            try:
                self.tx_hashes.append(str((await self._node.relay(op)).get("tx_hash")))
                return funded + amount
            except PieceworkError as error:
                in_doubt |= isinstance(error, OutcomeUnknown | BadAnswer)
                if is_transient(error) and await deadline.sleep(pause_asked_by(error)):
                    continue
                if in_doubt or isinstance(error, OpRejected):
                    if balance := await self._balance_above(record.id, funded):
                        return balance
                    if in_doubt:
                        raise OutcomeUnknown(
                            f"A deposit into channel {record.id} was sent, and may yet be mined. "
                            f"{error} `piecework channel list` shows it if so."
                        ) from error
                raise

    async def _signed(
        self, record: ChannelRecord, funded: int, amount: int, gas_fee: int
    ) -> ChannelDepositOp:
        node = self._node
        # A deposit that is repeated has the same nonce, and so is mined only once.
        salt = funded.to_bytes(32)
        valid_before = (await node.refresh()).now + SIGNATURE_LIFETIME
        digest = node.domains.authorization(
            node.wallet.address,
            self._ledger.domains.router,
            amount + gas_fee,
            valid_before,
            deposit_nonce(record.id, amount, salt),
        )
        return ChannelDepositOp(
            provider_id=record.provider_id,
            fee_bps=record.fee_bps,
            config=record.config,
            amount=amount,
            gas_fee=gas_fee,
            valid_before=valid_before,
            salt=salt,
            signature=node.wallet.sign(digest),
        )

    async def _balance_above(self, channel_id: str, funded: int) -> int | None:
        deadline = retry_deadline(min(self._patience, _REJECTION_SECS))
        while True:
            with suppress(PieceworkError):
                if (balance := (await self._ledger.state_of(channel_id)).balance) > funded:
                    return balance
            if not await deadline.sleep():
                return None
