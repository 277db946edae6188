"""Checks curation, the treasury, whether fees cover gas, and what a key holds."""

from typing import Literal

from piecework.chain.deployment import Deployment
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.contract import Contract
from piecework.chain.tx.costs import (
    CHANNEL_GAS,
    JOB_GAS,
    WEI_PER_ETH,
    assumed_native_price,
    cost_of_batched_job,
    cost_of_channel,
    cost_of_job,
    current_prices,
    format_native,
)
from piecework.chain.tx.policy import Policy
from piecework.chain.tx.transactions import native_balance, nonce_of
from piecework.keys.development import DevelopmentKey, reject_development_address
from piecework.ops.doctor.findings import Findings, fault, ok, warning
from piecework.ops.doctor.token import is_frozen
from piecework.protocol.ids import ZERO_ADDRESS
from piecework.protocol.money import DEFAULT_MAX_JOB_COST, format_amount, parse_amount

Role = Literal["relayer", "keeper", "provider", "client", "curation"]

_FEW_JOBS = 100
_RESERVED_ADDRESSES = 2**16  # zero, the precompiles and 0x…dEaD


async def check_holder(
    rpc: Rpc, chain_id: int, token: str, role: str, address: str, known: Deployment | None = None
) -> Findings:
    """Check that somebody can act for `address`, which is curation or the treasury."""
    ours = dict(known.contracts).values() if known else ()
    if int(address, 16) < _RESERVED_ADDRESSES or address == token or address in ours:
        yield fault(f"Nobody can act for {address}, the {role}. Name a wallet or a multisig.")
        return
    try:
        reject_development_address(address, chain_id, known)
    except DevelopmentKey as error:
        yield fault(f"The {role} {error}")
        return
    if role == "treasury" and await is_frozen(rpc, token, address):
        yield fault(f"The token has frozen the treasury {address}. Name another.")
    elif await rpc.call("eth_getCode", address, "latest") != "0x":
        yield ok(f"The {role} {address} is a contract.")
    elif await nonce_of(rpc, address) or await native_balance(rpc, address):
        yield ok(f"The {role} {address} is a wallet.")
    else:
        yield warning(
            f"The {role} {address} has never been used on this chain. Be sure that you hold its "
            "key: a multisig of another chain is not on this one."
        )


async def check_curation(rpc: Rpc, deployment: Deployment) -> Findings:
    contracts = Contracts(rpc, deployment)
    jobs, providers = contracts.job_registry, contracts.provider_registry
    curated = _curated(contracts)
    offered = {await each.read("pendingCuration") for each in curated} - {ZERO_ADDRESS}
    holders = {
        "curation": {await each.read("curation") for each in curated},
        "next curation": offered,
        "treasury": {await each.read("treasury") for each in curated if each is not providers},
    }
    for role, addresses in holders.items():
        for address in sorted(addresses):
            chain = (rpc, deployment.chain_id, deployment.contracts.usdc)
            async for finding in check_holder(*chain, role, address, deployment):
                yield finding
    if offered:
        yield warning(
            f"Curation is offered to {', '.join(sorted(offered))}, and the old key rules until "
            "that runs `piecework admin curation accept`."
        )
    if not await providers.read("isJobRegistry", jobs.address):
        yield fault(
            "The job registry may take no claims. Run "
            f"`piecework admin job-registry authorize {jobs.address}`."
        )
    if await providers.read("nextModelId") == 1:
        yield warning("There is no model yet. Run `piecework admin model register NAME`.")
    if await providers.read("nextProviderId") == 1:
        yield warning("There is no provider yet. Run `piecework admin provider register`.")


async def check_fees(
    rpc: Rpc, deployment: Deployment, coin_price: str | None, policy: Policy
) -> Findings:
    """Check that the gas fee covers gas. `coin_price` is the whole tokens for one ETH."""
    contracts = Contracts(rpc, deployment)
    gas_fee = await contracts.job_registry.read("gasFee")
    decimals = await contracts.usdc.read("decimals")
    prices = await current_prices(rpc, policy)
    alone, batched = cost_of_job(prices), cost_of_batched_job(prices)
    channel = cost_of_channel(prices) if contracts.channels else 0

    def tokens(atomic: int) -> str:
        return format_amount(atomic, decimals)

    fee = f"The gas fee of {tokens(gas_fee)}"
    if for_clients := _what_clients_need(gas_fee, decimals):
        yield warning(for_clients.strip())
    if coin_price is None:
        if deployment.is_development or not alone:
            yield ok(f"{fee} is enough: gas is worth nothing on this chain.")
        elif gas_fee == 0:
            yield fault(f"{fee} leaves the relayer unpaid. Set one: `piecework admin fees`.")
        else:
            even = tokens(gas_fee * WEI_PER_ETH // alone)
            assumed = tokens(assumed_native_price(deployment.chain_id, decimals))
            yield warning(
                f"{fee} covers a job's gas only while one unit of the native currency is worth at "
                f"most {even} tokens. Give --coin-price to have that checked. Without "
                f"PIECEWORK_COIN_PRICE, a node counts its losses at {assumed}."
            )
        return
    price = parse_amount(coin_price.strip(), decimals)
    alone, batched, channel = (-(-wei * price // WEI_PER_ETH) for wei in (alone, batched, channel))
    costs = (
        f"a job's {JOB_GAS:,} gas now costs {tokens(alone)}, and a job in a full batch at least "
        f"{tokens(batched)}"
    )
    if channel:
        costs += f". A channel's {CHANNEL_GAS:,} gas costs {tokens(channel)}"
    enough = max(alone, channel)
    fix = f"Run `piecework admin fees --gas-fee {tokens(enough)}`, or set more."
    fix += _what_clients_need(enough, decimals)
    if gas_fee < batched:
        yield fault(f"{fee} loses money on every job: {costs}. {fix}")
    elif gas_fee < alone:
        yield warning(f"{fee} loses money while jobs are few: {costs}. {fix}")
    elif gas_fee < channel:
        yield warning(f"{fee} loses money on channels: {costs}. {fix}")
    else:
        yield ok(f"{fee} is enough: {costs}.")


async def check_key(
    rpc: Rpc, deployment: Deployment, address: str, role: Role | None, policy: Policy
) -> Findings:
    """Check a key for its `role`. Without one, the chain says if it is curation or a provider."""
    contracts = Contracts(rpc, deployment)
    curators = {
        await registry.read(view)
        for registry in _curated(contracts)
        for view in ("curation", "pendingCuration")
    }
    provider_id = await contracts.provider_registry.read("idOf", address)
    role = role or ("curation" if address in curators else "provider" if provider_id else None)
    if role == "provider":
        check = _check_provider(contracts.provider_registry, address, provider_id)
    elif role in ("client", None):
        check = _check_client(rpc, contracts, address, certain=role is not None)
    else:
        if role == "curation" and address not in curators:
            yield fault(f"{address} is not curation. Set PIECEWORK_KEYSTORE to curation's key.")
        elif role != "curation" and address in curators:
            yield warning(f"The {role} {address} is curation too. Give a server a key of its own.")
        check = _check_gas_balance(rpc, address, role, policy)
    async for finding in check:
        yield finding
    if role != "relayer" and await is_frozen(rpc, contracts.usdc.address, address):
        yield fault(f"The token has frozen {address}, so it cannot pay or be paid. Use another.")


async def _check_gas_balance(rpc: Rpc, address: str, role: str, policy: Policy) -> Findings:
    balance = await native_balance(rpc, address)
    cost = max(1, cost_of_job(await current_prices(rpc, policy)))
    holds = f"The {role} {address} holds {format_native(balance)} of the native currency"
    if balance < cost:
        yield fault(f"{holds}, too little for gas. Send it some.")
    elif role != "curation" and balance < _FEW_JOBS * cost:
        yield warning(f"{holds}, the gas of about {balance // cost} jobs. Send it more.")
    else:
        yield ok(f"{holds}, the gas of about {balance // cost:,} jobs.")


async def _check_provider(providers: Contract, address: str, provider_id: int) -> Findings:
    ask = "Ask curation to run `piecework admin provider"
    if not provider_id:
        yield fault(f"{address} operates no provider. {ask} register {address} --ceiling N`.")
    elif not await providers.read("isListed", provider_id):
        yield fault(f"Provider {provider_id} is unlisted. {ask} set-listing {provider_id} listed`.")
    elif not await providers.read("effectiveCap", provider_id):
        yield fault(f"Provider {provider_id} may hold no job. {ask} set-ceiling {provider_id} N`.")
    else:
        yield ok(f"{address} operates provider {provider_id}, which is listed. It pays no gas.")


async def _check_client(rpc: Rpc, contracts: Contracts, address: str, *, certain: bool) -> Findings:
    decimals = await contracts.usdc.read("decimals")
    held = await contracts.usdc.read("balanceOf", address)
    prepaid = await contracts.job_registry.read("balanceOf", address)
    holds = (
        f"{address} holds {format_amount(held, decimals)} tokens, "
        f"{format_amount(prepaid, decimals)} prepaid and "
        f"{format_native(await native_balance(rpc, address))} of the native currency"
    )
    if max(held, prepaid) > await contracts.job_registry.read("gasFee"):
        yield ok(f"{holds}.")
    elif certain:
        yield fault(f"{holds}, too little for any job. Send it tokens.")
    else:
        yield warning(f"{holds}, too little for any job. If it is no client's, give --role.")


def _curated(contracts: Contracts) -> list[Contract]:
    return [each for each in contracts.registries if each is not contracts.ask_registry]


def _what_clients_need(gas_fee: int, decimals: int) -> str:
    """Return how clients accept a fee that takes most of their default limit, or else nothing."""
    limit = parse_amount(DEFAULT_MAX_JOB_COST, decimals)
    if 2 * gas_fee <= limit:
        return ""
    jobs = "every job" if gas_fee >= limit else "all but small jobs"
    enough = format_amount(gas_fee + limit, decimals)
    return (
        f" At a gas fee of {format_amount(gas_fee, decimals)}, clients reject {jobs} by default, "
        f"since their limit for one is {DEFAULT_MAX_JOB_COST}. Tell them to set "
        f"PIECEWORK_MAX_JOB_COST={enough}, and PIECEWORK_MAX_TOTAL_COST to match."
    )
