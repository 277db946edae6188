"""Gasless deposits into the prepaid balance, and withdrawals from it."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable

from piecework.client.errors import InsufficientFunds
from piecework.client.retries import retry_deadline, retry_transient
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


class PrepaidBalance:
    def __init__(self, node: NodeClient, patience: float) -> None:
        self._node = node
        self._patience = patience
        # Withdrawals share a nonce, and a lost response is resolved by comparing balances.
        self._one_at_a_time = asyncio.Lock()

    async def balances(self) -> Balances:
        return await self._node.get(f"/evm/balances/{self._node.wallet.address}", Balances)

    async def deposit(self, amount: int) -> Balances:
        node, owner = self._node, self._node.wallet.address
        async with self._one_at_a_time:
            before = await self.balances()
            require_amount(amount, before.wallet, f"The wallet {owner}", node.info.decimals)
            valid_before = (await node.refresh()).now + SIGNATURE_LIFETIME
            salt = secrets.token_bytes(32)
            signature = node.wallet.sign(node.domains.deposit(owner, amount, valid_before, salt))
            op = DepositOp(
                owner=owner,
                amount=amount,
                valid_before=valid_before,
                salt=salt,
                signature=signature,
            )
            return await self._move(op, lambda after: after.prepaid >= before.prepaid + amount)

    async def withdraw(self, amount: int | None, to: str) -> Balances:
        node, owner = self._node, self._node.wallet.address
        async with self._one_at_a_time:
            before = await self.balances()
            if amount is None:
                amount = before.prepaid - before.prepaid_committed
                if amount <= 0:
                    raise InsufficientFunds(f"{owner} has no free prepaid balance to withdraw.")
            require_amount(
                amount, before.prepaid, f"The prepaid balance of {owner}", node.info.decimals
            )
            deadline = (await node.refresh()).now + SIGNATURE_LIFETIME
            nonce = before.withdrawal_nonce
            op = WithdrawOp(
                owner=owner,
                to=to,
                amount=amount,
                nonce=nonce,
                deadline=deadline,
                signature=node.wallet.sign(
                    node.domains.withdrawal(owner, to, amount, nonce, deadline)
                ),
            )
            return await self._move(op, lambda after: after.withdrawal_nonce > nonce)

    async def _move(
        self, op: DepositOp | WithdrawOp, is_applied: Callable[[Balances], bool]
    ) -> Balances:
        """Relay `op`, and resend it while its outcome is unknown: its signature works only once."""
        deadline = retry_deadline(self._patience)
        in_doubt = False
        while True:
            try:
                await self._node.relay(op)
                break
            except PieceworkError as error:
                in_doubt |= isinstance(error, OutcomeUnknown | BadAnswer)
                if not in_doubt:
                    if is_busy(error) and await deadline.sleep(pause_asked_by(error)):
                        continue
                    raise
                # A refund moves a balance too, so that counts only once the signature is rejected.
                if not is_transient(error) and await self._shows(is_applied):
                    break
                if not (is_transient(error) and await deadline.sleep()):
                    raise OutcomeUnknown(
                        f"The request to {op.op} was sent, and may take effect in the next "
                        f"{SIGNATURE_LIFETIME // 60} minutes. {error} Check the balance before "
                        "you repeat it."
                    ) from error
        return await balances_after(f"request to {op.op}", self.balances, self._patience)

    async def _shows(self, is_applied: Callable[[Balances], bool]) -> bool:
        try:
            return is_applied(await self.balances())
        except PieceworkError:
            return False


async def balances_after(
    what: str, read: Callable[[], Awaitable[Balances]], patience: float
) -> Balances:
    try:
        return await retry_transient(read, patience)
    except PieceworkError as error:
        message = f"The {what} succeeded, but the new balance cannot be read. {error}"
        raise PieceworkError(message) from error


def require_amount(amount: int, held: int, holder: str, decimals: int) -> None:
    if amount == 0:
        raise InvalidInput("The amount must be more than zero.")
    if amount > held:
        raise InsufficientFunds(
            f"{holder} holds {format_amount(held, decimals)}, which is less than "
            f"{format_amount(amount, decimals)}. Name a smaller amount."
        )
