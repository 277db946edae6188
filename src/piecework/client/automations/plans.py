"""The plan of an owner's command, and the approvals and balances that it needs."""

from collections import Counter
from dataclasses import dataclass, field

from piecework.chain.abi.calls import Call
from piecework.chain.tx.transactions import native_balance
from piecework.client.automations.registry import AutomationRegistry
from piecework.client.orders import Draft
from piecework.conditions.job import NATIVE_DECIMALS
from piecework.protocol.money import format_amount


@dataclass(frozen=True)
class Spend:
    """Tokens that `spender` will pull from the owner."""

    token: str
    spender: str
    amount: int


@dataclass(frozen=True)
class Plan:
    """The transactions that a command will send, worked out before anything is signed."""

    purpose: str
    """Such as "delete automation 7"."""
    owner: str
    calls: tuple[Call, ...]
    """The last does the work. Approvals are not among them."""
    account: str | None = None
    automation_id: int | None = None
    fee: int = 0
    spends: tuple[Spend, ...] = ()
    warnings: tuple[str, ...] = ()
    tasks: tuple[Draft, ...] = field(default=(), repr=False)
    """The newly sealed tasks of its `compute:` calls."""

    @property
    def changes_nothing(self) -> bool:
        """Whether it is an update that the automation already agrees with. It has no calls."""
        return not self.calls

    @property
    def coin(self) -> int:
        """The native currency that its calls send, in wei."""
        return sum(call.value for call in self.calls)


def spends_of(pulls: list[tuple[str, str, int]]) -> tuple[Spend, ...]:
    """Sum the pulls by token and spender, since a second approval would replace the first."""
    totals = Counter[tuple[str, str]]()
    for token, spender, amount in pulls:
        totals[token, spender] += amount
    return tuple(Spend(*parties, amount) for parties, amount in totals.items() if amount)


async def approvals_for(
    registry: AutomationRegistry, plan: Plan, *, later: bool = False
) -> list[Call]:
    """Return the exact approvals that a plan needs. One for `later` ignores today's allowance."""
    calls = []
    for spend in plan.spends:
        allowed = await registry.read_token(spend.token, "allowance", plan.owner, spend.spender)
        if allowed >= spend.amount and not later:
            continue
        token = registry.token(spend.token)
        # USDT, for one, changes an allowance only from or to zero.
        if allowed and spend.token != registry.payment_token:
            calls.append(token.call("approve", spend.spender, 0))
        calls.append(token.call("approve", spend.spender, spend.amount))
    return calls


async def shortfall_of(registry: AutomationRegistry, plan: Plan, gas_cost: int = 0) -> str | None:
    """Return what the owner's wallet lacks as a sentence, or None."""
    for spend in plan.spends:
        held = await registry.read_token(spend.token, "balanceOf", plan.owner)
        if held < spend.amount:
            decimals = await registry.decimals_of(spend.token)
            is_payment = spend.token == registry.payment_token
            token = "the payment token" if is_payment else f"the token {spend.token}"
            use = "fees, rewards and funds" if is_payment else "funds"
            return (
                f"The wallet {plan.owner} holds {format_amount(held, decimals)} of {token}, and "
                f"needs {format_amount(spend.amount, decimals)} for {use}."
            )
    if (held := await native_balance(registry.rpc, plan.owner)) < plan.coin + gas_cost:
        uses = [use for use, wei in (("funds", plan.coin), ("gas", gas_cost)) if wei]
        return (
            f"The wallet {plan.owner} holds {format_amount(held, NATIVE_DECIMALS)} of the native "
            f"currency, and needs {format_amount(plan.coin + gas_cost, NATIVE_DECIMALS)} for "
            f"{' and '.join(uses)}."
        )
    return None
