"""Whether the contracts on a chain are ours, and are wired to each other."""

from piecework.chain.abi.artifacts import runtime_of
from piecework.chain.abi.events import Log
from piecework.chain.deployment import Addresses
from piecework.chain.errors import RpcError
from piecework.chain.rpc.blocks import head_height
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.contract import Contract
from piecework.ops.doctor.findings import Findings, fault, ok, warning
from piecework.protocol.ids import from_hex, keccak
from piecework.protocol.signing import contract_separator

# The length and Keccak hash of the runtime code that earlier versions deployed.
RELEASED = {
    "0.1.0": {
        "ProviderRegistry": (
            7_369,
            "c9c990058442256477cc4a5b9cf402833c0fad34435851ed9b44fb52f403f633",
        ),
        "AskRegistry": (3_096, "445a9c6a1f99929941d869b4e059042a4295f10207ac20fe45096c729cf702cf"),
        "JobRegistry": (24_297, "fd36589f14b959cc4cc59194593193351ddb838153bdc7dbdbbe3eaf97d197b7"),
        "AutomationInterpreter": (
            24_009,
            "6eaa3e9378d17b9959ee3f763720e6a1ab62bd40adc81cd3903b41f675800c4b",
        ),
        "AutomationAccount": (
            3_609,
            "15df07e4f75f1282890ca96d586ac0e93fc268bd885fb97e61b8e66150fee359",
        ),
        "AutomationRegistry": (
            22_299,
            "893aace196e593068f948e13cbb9e7f6b7bb7fd11665e4edb5b74d046750cd22",
        ),
    },
}
_DOMAIN_NAMES = {
    "JobRegistry": "VORQ Jobs",
    "ProviderRegistry": "VORQ Providers",
    "AskRegistry": "VORQ Asks",
    "AutomationInterpreter": "piecework Automations",
}
_WIDEST_SEARCH = 10_000
_MOST_SEARCHES = 40
_WAY_OUT = "Do not use this deployment file: get the right one from whoever deployed."


def is_our_code(contract: str, code: bytes) -> bool:
    """Vyper puts immutables after the code, so only they are left out of the comparison."""
    released = (contracts[contract] for contracts in RELEASED.values())
    return code.startswith(runtime_of(contract)) or any(
        keccak(code[:length]).hex() == digest for length, digest in released
    )


async def check_contracts(rpc: Rpc, chain_id: int, at: Addresses) -> Findings:
    addresses = {
        "JobRegistry": at.job_registry,
        "ProviderRegistry": at.provider_registry,
        "AskRegistry": at.ask_registry,
    }
    wiring = [
        ("JobRegistry", "registry", at.provider_registry),
        ("JobRegistry", "usdc", at.usdc),
        ("AskRegistry", "registry", at.provider_registry),
    ]
    if automations := at.automation_registry:
        addresses["AutomationRegistry"] = automations
    flaws = await _flaws_in_code(rpc, addresses)
    if automations and not flaws:
        registry = Contract(rpc, "AutomationRegistry", automations)
        parts = {
            "AutomationInterpreter": await registry.read("interpreter"),
            "AutomationAccount": await registry.read("accountCode"),
        }
        flaws = await _flaws_in_code(rpc, parts)
        addresses |= parts
        wiring += [
            ("AutomationRegistry", "usdc", at.usdc),
            ("AutomationRegistry", "jobRegistry", at.job_registry),
            ("AutomationInterpreter", "registry", automations),
            ("AutomationAccount", "registry", automations),
            ("AutomationAccount", "interpreter", parts["AutomationInterpreter"]),
        ]
    flaws = flaws or await _flaws_in_wiring(rpc, chain_id, addresses, wiring)
    for flaw in flaws:
        yield fault(flaw)
    if not flaws:
        yield ok(f"All {len(addresses)} have piecework's code, and are wired to each other.")


async def check_first_block(rpc: Rpc, at: Addresses, deployed_block: int) -> Findings:
    """An index that starts too late, or an endpoint without old logs, misses settings silently."""
    jobs = Contract(rpc, "JobRegistry", at.job_registry)
    head = await head_height(rpc)
    too_late = fault(
        f"The job registry's first logs are not found from block {deployed_block:,} on. "
        "Set deployed_block to the first block of the deployment or, if it is that, use "
        "an endpoint that keeps old logs."
    )
    # It is created a few transactions into the deployment, and may be busy soon after.
    first, width, widest = deployed_block, 10, _WIDEST_SEARCH
    for _ in range(_MOST_SEARCHES):
        if first > head or not width:
            yield too_late
            return
        last = min(head, first + width - 1)
        search = {"address": jobs.address, "fromBlock": hex(first), "toBlock": hex(last)}
        try:
            logs = await rpc.call("eth_getLogs", search)
        except RpcError:
            width = widest = width // 10
            continue
        if logs:
            served = ok(f"Their logs are served, from block {deployed_block:,}.")
            yield served if _start_with_its_creation(jobs, logs) else too_late
            return
        first, width = last + 1, min(10 * width, widest)
    yield warning(
        f"No log of the job registry was found soon after block {deployed_block:,}. Set "
        "deployed_block to the first block of the deployment, on an endpoint that keeps old logs."
    )


def _start_with_its_creation(jobs: Contract, logs: list[Log]) -> bool:
    """Later calls log each of these too, but only the constructor logs them together."""
    first = (log for log in logs if log["transactionHash"] == logs[0]["transactionHash"])
    topics = {log["topics"][0] for log in first}
    return topics >= set(
        map(jobs.topic, ("CurationChanged", "TreasuryChanged", "SlaAllowedChanged"))
    )


async def _flaws_in_code(rpc: Rpc, addresses: dict[str, str]) -> list[str]:
    flaws = []
    for name, address in addresses.items():
        code = from_hex(await rpc.call("eth_getCode", address, "latest"))
        if not code:
            flaws.append(
                f"There is no {name} at {address}. Check the deployment file, and that the "
                "endpoint has caught up with the chain."
            )
        elif not is_our_code(name, code):
            flaws.append(
                f"The code at {address} is not the {name} of this piecework or an earlier one. "
                f"If a newer one deployed it, upgrade. Otherwise: {_WAY_OUT}"
            )
    return flaws


async def _flaws_in_wiring(
    rpc: Rpc, chain_id: int, addresses: dict[str, str], wiring: list[tuple[str, str, str]]
) -> list[str]:
    contracts = {name: Contract(rpc, name, address) for name, address in addresses.items()}
    flaws = [
        f"{name}.{view}() is {found}, and the deployment has {expected}. {_WAY_OUT}"
        for name, view, expected in wiring
        if (found := await contracts[name].read(view)) != expected
    ]
    for name in filter(contracts.__contains__, _DOMAIN_NAMES):
        ours = contract_separator(_DOMAIN_NAMES[name], "2", chain_id, addresses[name])
        if await contracts[name].read("DOMAIN_SEPARATOR") != ours:
            flaws.append(f"{name} has another EIP-712 domain than we sign for. {_WAY_OUT}")
    return flaws
