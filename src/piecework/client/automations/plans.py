"""The plan of an owner's command, and the approvals and balances that it needs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from piecework.chain.abi.calls import Call
from piecework.chain.tx.transactions import native_balance
from piecework.client.automations.registry import AutomationRegistry
from piecework.client.orders import Draft
from piecework.protocol.money import NATIVE_DECIMALS, format_amount


class RegistryTerms(NamedTuple):
    """The contract's `Terms`: the argument of `create` and `update`."""

    definition: bytes
    metadata: bytes
    duration: int
    budget: int
    funds: tuple[tuple[str, int], ...]
    compute_jobs: tuple[str, ...]
    max_fee: int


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
    terms: RegistryTerms | None = field(default=None, repr=False)
    """What a creation or an update gives the registry."""
    escrow: int = 0
    """What it adds to the escrowed rewards."""

    @property
    def changes_nothing(self) -> bool:
        """Whether it is an update that the automation already agrees with. It has no calls."""
        return not self.calls

    @property
    def tokens(self) -> Counter[str]:
        """The most that it takes from the owner, by token."""
        totals = Counter[str]()
        for spend in self.spends:
            totals[spend.token] += spend.amount
        return totals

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


def combined(purpose: str, owner: str, plans: Sequence[Plan]) -> Plan:
    """Return several plans as one, for a Safe's batch or for their total cost."""
    spends = (spend for plan in plans for spend in plan.spends)
    return Plan(
        purpose,
        owner,
        tuple(call for plan in plans for call in plan.calls),
        fee=sum(plan.fee for plan in plans),
        spends=spends_of([(each.token, each.spender, each.amount) for each in spends]),
        tasks=tuple(task for plan in plans for task in plan.tasks),
        escrow=sum(plan.escrow for plan in plans),
    )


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
    for address, amount in plan.tokens.items():
        held = await registry.read_token(address, "balanceOf", plan.owner)
        if held < amount:
            decimals = await registry.decimals_of(address)
            is_payment = address == registry.payment_token
            token = "the payment token" if is_payment else f"the token {address}"
            use = "fees, rewards and funds" if is_payment else "funds"
            return (
                f"The wallet {plan.owner} holds {format_amount(held, decimals)} of {token}, and "
                f"needs {format_amount(amount, decimals)} for {use}."
            )
    if (held := await native_balance(registry.rpc, plan.owner)) < plan.coin + gas_cost:
        uses = [use for use, wei in (("funds", plan.coin), ("gas", gas_cost)) if wei]
        return (
            f"The wallet {plan.owner} holds {format_amount(held, NATIVE_DECIMALS)} of the native "
            f"currency, and needs {format_amount(plan.coin + gas_cost, NATIVE_DECIMALS)} for "
            f"{' and '.join(uses)}."
        )
    return None
