"""Putting the contracts on a chain."""

import rlp

from piecework.chain.contracts import Call, Contract, creation
from piecework.chain.deployment import Addresses
from piecework.chain.rpc import ChainError
from piecework.chain.sender import Receipt, Sender
from piecework.protocol.ids import from_hex, keccak, to_hex


async def deploy_dev_token(sender: Sender) -> str:
    """The development token's address. The sender is its admin."""
    return await _create(sender, "DevToken")


async def deploy_registries(sender: Sender, token: str, curation: str, treasury: str) -> Addresses:
    """Deploy the four registries and authorise the job registry.

    Only curation can authorise it. A sender that is not `curation` therefore starts as the
    provider registry's curation and offers the role on, and `curation` must `acceptCuration()`.
    """
    providers = await _create(sender, "ProviderRegistry", sender.address)
    asks = await _create(sender, "AskRegistry", providers)
    jobs = await _create(sender, "JobRegistry", providers, token, curation, treasury)
    automations = await deploy_automations(sender, token, jobs, curation, treasury)

    registry = Contract(sender.rpc, "ProviderRegistry", providers)
    await transact(sender, registry.call("setJobRegistry", jobs, True))
    if curation.lower() != sender.address:
        await transact(sender, registry.call("transferCuration", curation))
    return Addresses(
        job_registry=jobs,
        provider_registry=providers,
        ask_registry=asks,
        automation_registry=automations,
        usdc=token,
    )


async def deploy_automations(
    sender: Sender, token: str, job_registry: str, curation: str, treasury: str
) -> str:
    """The automation registry's address.

    The interpreter and the accounts obey the address that the registry will have, so the sender
    must send nothing else meanwhile. If it does, the registry refuses to deploy.
    """
    nonce = int(await sender.rpc.call("eth_getTransactionCount", sender.address, "pending"), 16)
    registry = created_address(sender.address, nonce + 2)
    interpreter = await _create(sender, "AutomationInterpreter", registry)
    account = await _create(sender, "AutomationAccount", registry, interpreter)
    return await _create(
        sender, "AutomationRegistry", interpreter, account, token, job_registry, curation, treasury
    )


def created_address(deployer: str, nonce: int) -> str:
    """Where the deployer's transaction with this nonce puts a contract."""
    return to_hex(keccak(rlp.encode([from_hex(deployer), nonce]))[12:])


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
