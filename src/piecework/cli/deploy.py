"""`piecework deploy`."""

import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from cyclopts.validators import Number

from piecework.cli.findings import findings_json, print_findings
from piecework.cli.options import Json, parsing_option
from piecework.cli.output import note, print_fields, print_json, print_table, say
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.protocol.ids import parse_address

if TYPE_CHECKING:
    from piecework.ops.deploy.params import DeployParams
    from piecework.ops.deploy.plan import StepCost
    from piecework.ops.doctor.findings import Finding

_LOCAL_NODE = "http://127.0.0.1:8402"
_RESUME_HINT = "Nothing is lost: the same command goes on from here."


async def deploy(
    *,
    folder: Annotated[Path, Parameter(name="--dir")],
    chain_id: Annotated[int | None, Parameter(validator=Number(gt=0, lt=2**63))] = None,
    token: str | None = None,
    curation: str | None = None,
    treasury: str | None = None,
    node_url: str = _LOCAL_NODE,
    public_rpc_url: str = "",
    dry_run: bool = False,
    json: Json = False,
) -> None:
    """Deploy the contracts on a chain, or add to a deployment the companions that it lacks.

    A new deployment needs --chain-id, --token, --curation and --treasury. One that is already in
    --dir needs none of them, and its file keeps its URLs.

    Parameters
    ----------
    folder
        Where deployment.json, the files for an explorer and the progress are written.
    chain_id
        The chain that you mean. An endpoint that serves another is rejected.
    token
        The payment token's address. It needs EIP-3009, as USDC has.
    curation
        The wallet or multisig that will list providers and set the fees.
    treasury
        Where the fees go.
    node_url
        Where clients will find your node. It is written to deployment.json.
    public_rpc_url
        An endpoint to write to deployment.json, for anyone to see: give none with an API key.
        Without it, whoever uses the file sets PIECEWORK_RPC_URL.
    dry_run
        Check everything and show the plan and its cost, but send and write nothing.
    """
    from piecework.chain.deployment import given_rpc_url
    from piecework.chain.rpc.client import Rpc
    from piecework.chain.settings import ChainSettings
    from piecework.keys.accounts import FILE_NAME
    from piecework.keys.keystore import find_wallet
    from piecework.ops.deploy import adding
    from piecework.ops.deploy.deployer import Deployer, is_finished
    from piecework.ops.deploy.params import DeployParams, code_hash
    from piecework.ops.doctor.endpoint import check_endpoints, genesis_of
    from piecework.ops.doctor.findings import faults_in

    folder = folder.expanduser()
    given = {"token": token, "curation": curation, "treasury": treasury}
    roles = {name: _address(name, text) for name, text in given.items() if text is not None}
    node_url = _public_url("--node-url", node_url)
    public_rpc_url = " ".join(_public_url("--public-rpc-url", u) for u in public_rpc_url.split())
    existing = adding.load_incomplete(folder) if is_finished(folder) else None
    if existing:
        if chain_id not in (None, existing.chain_id):
            raise adding.describes_another(folder, "chain-id")
        chain_id = existing.chain_id
    elif chain_id is None or len(roles) < len(given):
        required = {"chain-id": chain_id, **given}
        missing = ", ".join(f"--{name}" for name, value in required.items() if value is None)
        raise InvalidInput(
            f"There is no {FILE_NAME} in {folder} to add to, and a new deployment also needs "
            f"{missing}."
        )
    if not (rpc_url := given_rpc_url() or public_rpc_url or (existing.rpc_url if existing else "")):
        raise InvalidInput("Set PIECEWORK_RPC_URL to the chain's RPC endpoint.")
    policy = ChainSettings.from_environment().policy()
    wallet = find_wallet(None, "deployer")

    async with Rpc(rpc_url, chain_id=chain_id) as rpc:
        found: dict[str, object] = {"genesis": await genesis_of(rpc), "code_hash": code_hash()}
        if existing:
            await adding.require_same_roles(rpc, folder, existing.contracts, roles)
            found |= dict.fromkeys(given, "") | {"existing": existing.contracts}
        terms = DeployParams.model_validate(
            {"chain_id": chain_id, "deployer": wallet.address} | roles | found
        )
        kind = adding.CompanionDeployer if existing else Deployer
        deployer = kind(folder, rpc, wallet, terms, policy)
        with nullcontext() if dry_run else deployer.holding_folder():
            note("Checking the chain, the token and the addresses")
            findings = await deployer.prepare(rpc_url)
            if public_rpc_url not in ("", rpc_url):
                findings += await check_endpoints(
                    public_rpc_url, chain_id, policy, "public endpoint"
                )
            report = {"checks": findings_json(findings)} | _plan_json(deployer.plan)
            if not json:
                _print_plan(findings, deployer.plan)
            if (faults := faults_in(findings)) or dry_run:
                if json:
                    print_json(report)
                if faults:
                    raise PieceworkError(f"Nothing was sent. {faults[0].message}")
                note("Nothing was sent. Run it without --dry-run to deploy.")
                return
            try:
                deployment = await deployer.deploy(node_url, public_rpc_url, note)
            except PieceworkError as error:
                raise PieceworkError(f"{error} {_RESUME_HINT}") from None

    files = {"deployment": str(folder / FILE_NAME), "verification": str(deployer.verification)}
    steps = _next_steps(terms, files["deployment"])
    contracts = deployment.contracts.model_dump()
    if json:
        hashes = [step.receipt.tx_hash for step in deployer.mined]
        made = {"contracts": contracts, "transactions": hashes}
        print_json(report | files | made | {"next_steps": [command for command, _ in steps]})
        return
    say()
    channels = {f"channel_{name}": at for name, at in contracts.pop("channels").items()}
    print_fields(contracts | channels | files)
    if existing:
        say("\nAdded. Restart the node with the new file, and then hand the file out.")
        return
    say("\nDeployed. Next, with curation's key in PIECEWORK_KEYSTORE:\n")
    print_table((), [(f"  {command}", f"# {why}") for command, why in steps])
    if terms.curation != terms.deployer:
        say(f"\nFor a multisig, add `--from {terms.curation} --unsigned` to each admin command.")
    if node_url == _LOCAL_NODE:
        say("\nThe file's node_url is on this machine. Change it before you hand the file out.")


def _address(name: str, text: str) -> str:
    with parsing_option(name):
        return parse_address(text)


def _public_url(option: str, text: str) -> str:
    from yarl import URL

    try:
        url = URL(text.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InvalidInput(f"{option} is not a valid http:// or https:// URL.")
    if url.user or url.password:
        raise InvalidInput(f"{option} is written for anyone to read. Give one with no password.")
    return text.strip()


def _plan_json(plan: list["StepCost"]) -> dict[str, Any]:
    from piecework.ops.deploy.plan import funds_needed

    return {
        "plan": [{"step": x.name, "gas": x.gas, "cost": x.cost, "sent": x.sent} for x in plan],
        "cost": sum(line.cost for line in plan if not line.sent),
        "needed": funds_needed(plan),
    }


def _print_plan(findings: list["Finding"], plan: list["StepCost"]) -> None:
    from piecework.chain.tx.costs import format_native

    print_findings(findings)
    if plan:
        left = [line for line in plan if not line.sent]
        rows = [(x.name, f"{x.gas:,}", "sent" if x.sent else format_native(x.cost)) for x in plan]
        gas, cost = sum(line.gas for line in left), sum(line.cost for line in left)
        say()
        print_table(
            ("step", "gas", "native currency"),
            [*rows, ("to send", f"{gas:,}", format_native(cost))],
        )
    say()


def _next_steps(terms: "DeployParams", file: str) -> list[tuple[str, str]]:
    if terms.existing:
        return []
    accept = ("piecework admin curation accept", "until then the deployer is curation")
    return [
        (f"export PIECEWORK_DEPLOYMENT={shlex.quote(file)}", "for every command"),
        *([accept] if terms.curation != terms.deployer else []),
        ("piecework admin model register NAME", "the built-in embedder is all-MiniLM-L6-v2"),
        ("piecework admin provider register OPERATOR --ceiling 64", "the address of a worker"),
        ("piecework doctor --no-node --coin-price PRICE", "says what a job's gas costs"),
        ("piecework admin fees --gas-fee AMOUNT", "at least that"),
    ]
