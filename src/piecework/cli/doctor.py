"""`piecework doctor`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from piecework.cli.findings import findings_json, print_findings
from piecework.cli.options import Json, RpcUrl
from piecework.cli.output import note, print_json, say


async def doctor(
    *,
    role: Literal["relayer", "keeper", "provider", "client", "curation"] | None = None,
    folder: Annotated[Path | None, Parameter(name="--dir")] = None,
    database: str | None = None,
    blobs: str | None = None,
    rpc_url: RpcUrl = None,
    coin_price: Annotated[str | None, Parameter(env_var="PIECEWORK_COIN_PRICE")] = None,
    no_node: bool = False,
    json: Json = False,
) -> int:
    """Check a set-up, and say what to fix.

    Parameters
    ----------
    role
        What the key is for. Curation and providers are recognised from the chain.
    folder
        A node's folder, to check its database and blobs. A deployment.json in DIR is used unless
        PIECEWORK_DEPLOYMENT names another.
    database
        As for `piecework node`.
    blobs
        As for `piecework node`.
    coin_price
        The price of the native currency (1 ETH) in payment tokens, to check the gas fee against.
    no_node
        Do not expect a node to be running.
    """
    from piecework.ops.doctor.findings import faults_in
    from piecework.ops.doctor.run import DoctorOptions, run_doctor

    note("Checking")  # No spinner: it would draw over the prompt for a password.
    options = DoctorOptions(
        role, folder, database, blobs, rpc_url, coin_price, with_node=not no_node
    )
    findings = await run_doctor(options)
    faults = len(faults_in(findings))
    if json:
        print_json({"faults": faults, "checks": findings_json(findings)})
    else:
        print_findings(findings)
        say(f"\n{faults} to fix." if faults else "\nNo fault was found.")
    return 1 if faults else 0
