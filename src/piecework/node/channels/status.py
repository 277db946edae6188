"""A channel's state as a fold over its events, with the transactions that its gas fees cover.

One gas fee covers its deposit, one interim transaction (a claim or a partial refund), the exit,
and one payout. The exit is a refund or a claim that leaves nothing, or a request to close and the
close. A withdrawal or a request to close also lets the provider claim twice: at once, and when the
calls in flight have ended.
"""

from dataclasses import dataclass, replace

from piecework.chain.abi.events import Event

CLAIMS_FOR_A_WITHDRAWAL = 2


@dataclass(frozen=True)
class IndexedState:
    """The field names are stored."""

    balance: int = 0
    total_claimed: int = 0
    withdraw_amount: int = 0
    withdrawable_at: int | None = None
    closable_at: int | None = None
    deposits: int = 0
    """Those that have paid a gas fee."""
    is_open: bool = False
    """It has not been emptied since such a deposit, so its exit is covered."""
    interim_left: int = 0
    urgent_claims_left: int = 0
    last_claim_tx: str | None = None

    @property
    def unclaimed(self) -> int:
        return self.balance - self.total_claimed

    def after(self, event: Event) -> "IndexedState":
        """Return the state after one of the channel's events."""
        args = event.args
        match event.name:
            case "ChannelFunded":
                deposits, interim = self.deposits + 1, self.interim_left + 1
                return replace(self, deposits=deposits, interim_left=interim, is_open=True)
            case "Deposited":
                return replace(self, balance=args["newBalance"])
            case "Claimed":
                claimed = args["newTotalClaimed"]
                spent = self._less_a_claim()
                return replace(spent, total_claimed=claimed, last_claim_tx=event.tx_hash)._less(0)
            case "Refunded":
                return self._refunded(args["amount"], event.tx_hash)
            case "WithdrawInitiated":
                return replace(
                    self,
                    withdraw_amount=args["amount"],
                    withdrawable_at=args["finalizeAfter"],
                    urgent_claims_left=CLAIMS_FOR_A_WITHDRAWAL,
                )
            case "WithdrawFinalized":
                return self._less(args["amount"])._without_withdrawal()
            case "CloseRequested":
                at = args["closableAt"]
                return replace(self, closable_at=at, urgent_claims_left=CLAIMS_FOR_A_WITHDRAWAL)
        return self

    def covers_claim(self, total: int) -> bool:
        """Return whether a claim of `total` needs nothing of the treasury's share."""
        is_exit = self.is_open and total >= self.balance
        is_covered = is_exit or bool(self.urgent_claims_left or self.interim_left)
        return total > self.total_claimed and is_covered

    def _refunded(self, amount: int, tx_hash: str) -> "IndexedState":
        state = self._less(amount)
        # A refund and its claim are one transaction.
        if state.unclaimed and tx_hash != self.last_claim_tx:
            state = replace(state, interim_left=max(0, state.interim_left - 1))
        if self.withdraw_amount > amount:
            return replace(state, withdraw_amount=self.withdraw_amount - amount)
        return state._without_withdrawal()

    def _less(self, amount: int) -> "IndexedState":
        balance = self.balance - amount
        return replace(self, balance=balance, is_open=self.is_open and balance > self.total_claimed)

    def _less_a_claim(self) -> "IndexedState":
        if self.urgent_claims_left:
            return replace(self, urgent_claims_left=self.urgent_claims_left - 1)
        return replace(self, interim_left=max(0, self.interim_left - 1))

    def _without_withdrawal(self) -> "IndexedState":
        left = self.urgent_claims_left if self.closable_at else 0
        return replace(self, withdraw_amount=0, withdrawable_at=None, urgent_claims_left=left)
