"""The limit on what the gateway spends in any 24 hours."""

from dataclasses import dataclass

from piecework.client.errors import SpendingLimit
from piecework.gateway.records import PERIOD_SECS, CallRecords
from piecework.protocol.money import format_amount


@dataclass(frozen=True)
class RollingLimit:
    records: CallRecords
    amount: int
    decimals: int

    def check(self, cost: int) -> None:
        """Raise unless `cost` fits. Save it before the next await."""
        if (spent := self.records.spent()) + cost > self.amount:
            raise SpendingLimit(
                f"This job could cost {self.tokens(cost)}, and {self.tokens(spent)} of the "
                f"gateway's limit of {self.tokens(self.amount)} in {PERIOD_SECS // 3_600} hours is "
                "spent or in escrow. Each job pays a gas fee. Wait, or raise --max-total-cost."
            )

    def tokens(self, atomic: int) -> str:
        return format_amount(atomic, self.decimals)
