"""Estimates what a deployment will cost, before anything is sent."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from piecework.chain.errors import ChainError, Reverted, RpcError
from piecework.chain.rpc.blocks import get_header
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.costs import current_prices, format_native
from piecework.chain.tx.fee_limits import FeeLimits
from piecework.chain.tx.policy import (
    MAX_TRANSACTION_GAS,
    Policy,
    above_the_tx_fee_cap,
    below_the_minimum_tip,
    with_margin,
)
from piecework.chain.tx.transactions import (
    TooMuchGas,
    created_address,
    estimate_gas,
    native_balance,
    suggested_tip,
)
from piecework.ops.deploy.params import DeployParams
from piecework.ops.deploy.steps import DeployStep
from piecework.ops.doctor.findings import Findings, fault, ok

# These steps use contracts that do not exist yet, so no endpoint can estimate them.
_GAS_OF_A_SETTING = 50_000
_GAS_OF_A_CONSTRUCTOR = 100_000
_GAS_OF_LAUNCHING = 350_000
# The base fee may rise by this much before the last contract is sent.
_RISE_PERCENT = 20


@dataclass(frozen=True, slots=True)
class StepCost:
    name: str
    gas: int
    cost: int
    """In wei, at today's prices."""
    deposit: int
    """What the wallet must hold to send it: its whole gas limit, at its highest fee."""
    sent: bool


def funds_needed(plan: Sequence[StepCost]) -> int:
    """Return the wei that the deployer must hold for the steps not yet sent."""
    needed = spent = 0
    for step in plan:
        if not step.sent:
            needed = max(needed, spent + step.deposit)
            spent += step.cost
    return needed


async def make_plan(
    rpc: Rpc, params: DeployParams, policy: Policy, sent: Container[str]
) -> list[StepCost]:
    # The chain's own gas ceiling. `check_fee_limits` reports the endpoint's, which can be raised.
    prices = await current_prices(rpc, replace(policy, max_tx_fee=None))
    plan: list[StepCost] = []
    largest = (0, 1)

    async def execute(step: DeployStep) -> str:
        nonlocal largest
        by_size = largest[0] * len(step.code) // largest[1]
        if step.reads_registries and not params.existing:
            gas = by_size + _GAS_OF_A_CONSTRUCTOR
        elif step.call.to is None:
            gas = await _gas_to_create(rpc, step, params.deployer)
            largest = max(largest, (gas, len(step.code)))
        elif step.code:
            gas = by_size + _GAS_OF_LAUNCHING
        else:
            gas = _GAS_OF_A_SETTING
        if gas > prices.gas_ceiling:
            raise _does_not_fit(step, f"a transaction may use only {prices.gas_ceiling:,} gas")
        size, limit = len(step.call.data), with_margin(gas, prices.gas_ceiling, policy)
        max_fee = min(prices.fees.max_fee, policy.for_gas(limit).max_fee_per_gas)
        deposit = limit * max_fee + prices.of_mined(0, size)
        plan.append(
            StepCost(step.name, gas, prices.of_mined(gas, size), deposit, step.name in sent)
        )
        return created_address(params.deployer, len(plan))

    await params.run_steps(rpc, execute)
    return plan


async def measure_fee_limits(rpc: Rpc, limits: FeeLimits) -> None:
    """Find every limit of the endpoint that a step could meet."""
    head, tip = await get_header(rpc), await suggested_tip(rpc)
    gas = min(MAX_TRANSACTION_GAS, head.gas_limit)
    await limits.discover(gas, _risen(head.base_fee), tip)


async def check_fee_limits(rpc: Rpc, policy: Policy, plan: Sequence[StepCost]) -> Findings:
    """Report a step that the endpoint would reject, before the first is sent."""
    if not (left := [step for step in plan if not step.sent]):
        return
    largest = max(left, key=lambda step: step.gas)
    base_fee, tip = _risen((await get_header(rpc)).base_fee), await suggested_tip(rpc)
    if why := below_the_minimum_tip(policy):
        yield fault(why)
    elif why := above_the_tx_fee_cap(largest.gas, base_fee, tip, policy):
        yield fault(f"{largest.name} must fit even if gas gets {_RISE_PERCENT}% dearer. {why}")


def _risen(base_fee: int) -> int:
    return base_fee * (100 + _RISE_PERCENT) // 100


async def check_funds(rpc: Rpc, deployer: str, plan: Sequence[StepCost]) -> Findings:
    balance, needed = await native_balance(rpc, deployer), funds_needed(plan)
    holds = f"{deployer} holds {format_native(balance)} of the native currency, and needs"
    if balance < needed:
        yield fault(
            f"{holds} {format_native(needed)}. Send it {format_native(needed - balance)} or more."
        )
    else:
        yield ok(f"{holds} {format_native(needed)}.")


async def _gas_to_create(rpc: Rpc, step: DeployStep, deployer: str) -> int:
    try:
        return await estimate_gas(rpc, step.call, deployer)
    except TooMuchGas:
        raise _does_not_fit(step, "it needs more gas than a transaction may use") from None
    except (Reverted, RpcError) as error:
        raise _does_not_fit(step, error.message) from None


def _does_not_fit(step: DeployStep, why: str) -> ChainError:
    return ChainError(
        f"The chain would not take {step.name}: {why}. piecework needs contracts of 24,576 bytes, "
        "and transactions of about 6,000,000 gas."
    )
