"""Adds the channel contracts to a finished deployment. They have no owner, so any key can.

deployment.json         gains `contracts.channels`, and is otherwise kept
verification/channels/  for a block explorer
deploy/channels/        what it was started with, and the signed transactions
"""

from pathlib import Path

from piecework.chain.deployment import Addresses, Deployment, record_channels
from piecework.chain.errors import DeploymentError
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.contract import Contract
from piecework.keys.accounts import FILE_NAME
from piecework.ops.deploy.deployer import Deployer, never_replaced
from piecework.ops.doctor.code import check_contracts
from piecework.ops.doctor.findings import Finding, run_check


def load_without_channels(folder: Path) -> Deployment:
    """Return the folder's deployment. Raises DeploymentError if there is nothing to add to it."""
    deployment = Deployment.load(folder / FILE_NAME)
    if deployment.contracts.channels:
        raise never_replaced(folder)
    return deployment


async def require_same_roles(rpc: Rpc, folder: Path, at: Addresses, roles: dict[str, str]) -> None:
    """Raise if the token, curation or treasury that was asked for is not the deployment's."""
    jobs = Contract(rpc, "JobRegistry", at.job_registry)
    views = {
        "token": ["usdc"],
        "treasury": ["treasury"],
        "curation": ["curation", "pendingCuration"],
    }
    for role, address in roles.items():
        if address not in [await jobs.read(view) for view in views[role]]:
            raise describes_another(folder, role)


def describes_another(folder: Path, option: str) -> DeploymentError:
    return DeploymentError(
        f"{never_replaced(folder)} To add the channel contracts to it, leave out --{option}, "
        "which does not match it."
    )


class ChannelDeployer(Deployer):
    _SUBFOLDER = "channels"

    def _require_work(self) -> None:
        load_without_channels(self._folder)

    async def _check_addresses(self) -> list[Finding]:
        params = self._params
        assert params.existing is not None
        return await run_check(
            "contracts", check_contracts(self._rpc, params.chain_id, params.existing)
        )

    def _publish(self, addresses: Addresses, node_url: str, public_rpc_url: str) -> Deployment:
        assert addresses.channels is not None
        record_channels(self._folder / FILE_NAME, addresses.channels)
        return Deployment.load(self._folder / FILE_NAME)
