"""Moving money into and out of the prepaid balance, with the node paying the gas."""

import asyncio
import secrets
from collections.abc import Callable

from piecework.client.errors import InsufficientFunds
from piecework.client.patience import Patience, patiently
from piecework.nodeapi import (
    BadAnswer,
    NodeClient,
    OutcomeUnknown,
    is_busy,
    is_transient,
    pause_asked_by,
)
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.protocol.money import format_amount
from piecework.protocol.wire.discovery import Balances
from piecework.protocol.wire.ops import DepositOp, WithdrawOp

SIGNATURE_LIFETIME = 900


class Funds:
    def __init__(self, link: NodeClient, patience: float) -> None:
        self._link = link
        self._patience = patience
        # Withdrawals share a nonce, and a lost reply is made good by comparing balances.
        self._one_at_a_time = asyncio.Lock()

    async def balances(self) -> Balances:
        return await self._link.get(f"/evm/balances/{self._link.wallet.address}", Balances)

    async def deposit(self, amount: int) -> Balances:
        link, owner = self._link, self._link.wallet.address
        async with self._one_at_a_time:
            before = await self.balances()
            require_amount(amount, before.wallet, f"The wallet {owner}", link.info.decimals)
            valid_before = (await link.refresh()).now + SIGNATURE_LIFETIME
            salt = secrets.token_bytes(32)
            signature = link.wallet.sign(link.domains.deposit(owner, amount, valid_before, salt))
            op = DepositOp(
                owner=owner,
                amount=amount,
                valid_before=valid_before,
                salt=salt,
                signature=signature,
            )
            return await self._move(op, lambda after: after.prepaid >= before.prepaid + amount)

    async def withdraw(self, amount: int | None, to: str) -> Balances:
        link, owner = self._link, self._link.wallet.address
        async with self._one_at_a_time:
            before = await self.balances()
            if amount is None:
                amount = before.prepaid - before.prepaid_committed
                if amount <= 0:
                    raise InsufficientFunds(f"{owner} has no free prepaid balance to withdraw.")
            require_amount(
                amount, before.prepaid, f"The prepaid balance of {owner}", link.info.decimals
            )
            deadline = (await link.refresh()).now + SIGNATURE_LIFETIME
            nonce = before.withdrawal_nonce
            op = WithdrawOp(
                owner=owner,
                to=to,
                amount=amount,
                nonce=nonce,
                deadline=deadline,
                signature=link.wallet.sign(
                    link.domains.withdrawal(owner, to, amount, nonce, deadline)
                ),
            )
            return await self._move(op, lambda after: after.withdrawal_nonce > nonce)

    async def _move(
        self, op: DepositOp | WithdrawOp, has_landed: Callable[[Balances], bool]
    ) -> Balances:
        """The signature works once, so it is sent again for as long as its fate is unknown."""
        patience = Patience(self._patience)
        in_doubt = False
        while True:
            try:
                await self._link.relay(op)
                break
            except PieceworkError as error:
                in_doubt |= isinstance(error, OutcomeUnknown | BadAnswer)
                if not in_doubt:
                    if is_busy(error) and await patience.pause(pause_asked_by(error)):
                        continue
                    raise
                # A refund moves a balance too, so that counts only once the signature is refused.
                if not is_transient(error) and await self._shows(has_landed):
                    break
                if not (is_transient(error) and await patience.pause()):
                    raise OutcomeUnknown(
                        f"The request to {op.op} was sent, and may take effect in the next "
                        f"{SIGNATURE_LIFETIME // 60} minutes. {error} Check the balance before "
                        "you repeat it."
                    ) from error
        try:
            return await patiently(self.balances, self._patience)
        except PieceworkError as error:
            raise PieceworkError(
                f"The request to {op.op} succeeded, but the new balance cannot be read. {error}"
            ) from error

    async def _shows(self, has_landed: Callable[[Balances], bool]) -> bool:
        try:
            return has_landed(await self.balances())
        except PieceworkError:
            return False


def require_amount(amount: int, held: int, holder: str, decimals: int) -> None:
    if amount == 0:
        raise InvalidInput("The amount must be more than zero.")
    if amount > held:
        raise InsufficientFunds(
            f"{holder} holds {format_amount(held, decimals)}, which is less than "
            f"{format_amount(amount, decimals)}. Name a smaller amount."
        )
