"""Putting the contracts on a chain."""

from piecework.chain.contracts import Call, Contract, creation
from piecework.chain.deployment import Addresses
from piecework.chain.rpc import ChainError
from piecework.chain.sender import Receipt, Sender


async def deploy_dev_token(sender: Sender) -> str:
    """The development token's address. The sender is its admin."""
    return await _create(sender, "DevToken")


async def deploy_registries(sender: Sender, token: str, curation: str, treasury: str) -> Addresses:
    """Deploy the three registries and authorise the job registry.

    Only curation can authorise it. A sender that is not `curation` therefore starts as the
    provider registry's curation and offers the role on, and `curation` must `acceptCuration()`.
    """
    providers = await _create(sender, "ProviderRegistry", sender.address)
    asks = await _create(sender, "AskRegistry", providers)
    jobs = await _create(sender, "JobRegistry", providers, token, curation, treasury)

    registry = Contract(sender.rpc, "ProviderRegistry", providers)
    await transact(sender, registry.call("setJobRegistry", jobs, True))
    if curation.lower() != sender.address:
        await transact(sender, registry.call("transferCuration", curation))
    return Addresses(job_registry=jobs, provider_registry=providers, ask_registry=asks, usdc=token)


async def transact(sender: Sender, call: Call) -> Receipt:
    """Send `call`, and raise if it fails in its block."""
    receipt = await sender.send(call)
    if not receipt.success:
        raise ChainError(f"The transaction {receipt.tx_hash} was mined, but it reverted.")
    return receipt


async def _create(sender: Sender, contract: str, *args: object) -> str:
    receipt = await transact(sender, creation(contract, *args))
    if receipt.contract_address is None:
        raise ChainError(f"The receipt of {receipt.tx_hash} does not name the new {contract}.")
    return receipt.contract_address
