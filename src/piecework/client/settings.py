"""A client's options, and where each comes from when it is not given."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from piecework.chain.deployment import DEVELOPMENT_CHAIN_ID, Deployment, find_deployment
from piecework.client.inputs import Tokens, atomic
from piecework.client.spending_limit import Budget
from piecework.keys.keystore import find_wallet
from piecework.nodeapi.http import is_loopback_url
from piecework.protocol.errors import InvalidInput
from piecework.protocol.keys import Wallet
from piecework.protocol.money import DEFAULT_MAX_JOB_COST
from piecework.protocol.wire.discovery import ChainInfo

DEFAULT_SLA = 3_600
DEFAULT_PATIENCE = 120.0
DEFAULT_MAX_TOTAL_COST = "10"
DEVELOPMENT_MAX_TOTAL_COST = "1000"

DeploymentSource = Deployment | Path | str | None


class ClientOptions(TypedDict, total=False):
    node_url: str | None
    """Instead of the deployment's. With no deployment, one off loopback needs `trust_node`."""
    trust_node: bool
    """Accept that a node with no deployment to check it against can read the input."""
    key: Wallet | str | bytes | None
    prepaid: bool
    """Pay from the prepaid balance and not from the wallet."""
    sla: int
    """The seconds that a provider has, from its claim, to settle."""
    max_job_cost: Tokens | None
    """The largest escrow that one job may have."""
    max_total_cost: Tokens | None
    """The most that this client object may have spent and in escrow together."""
    patience: float
    """The seconds for which a node that has gone silent is tried again."""


class JobOptions(TypedDict, total=False):
    custom_id: str
    """Sealed with the task, and returned with its result."""
    provider: int
    """This provider's id, and no other."""
    sla: int
    prepaid: bool
    units_out: int
    """The most output units to pay for, if not the request's own token ceiling."""
    expires_in: int
    """The seconds for which the order waits to be claimed."""
    open_order: bool
    """Let any provider claim it. It is sealed to the node, whose operator can read the input."""
    rate_in: Tokens
    """What an open order pays for a million input units, if not the best ask."""
    rate_out: Tokens


@dataclass(frozen=True)
class Settings:
    deployment: Deployment | None
    node_url: str
    wallet: Wallet
    prepaid: bool
    sla: int
    max_job_cost: Tokens | None
    max_total_cost: Tokens | None
    patience: float

    def budget_on(self, chain: ChainInfo) -> Budget:
        development = chain.chain_id == DEVELOPMENT_CHAIN_ID
        default_total = DEVELOPMENT_MAX_TOTAL_COST if development else DEFAULT_MAX_TOTAL_COST
        return Budget(
            _limit("max_job_cost", self.max_job_cost, DEFAULT_MAX_JOB_COST, chain.decimals),
            _limit("max_total_cost", self.max_total_cost, default_total, chain.decimals),
            chain.decimals,
        )


def settings_of(source: DeploymentSource, options: ClientOptions) -> Settings:
    refuse_unknown(options, ClientOptions)
    node_url, key = options.get("node_url"), options.get("key")
    if node_url and not (source or os.environ.get("PIECEWORK_DEPLOYMENT")):
        # A development deployment that happens to be on this machine says nothing of that node.
        deployment = None
        if not (is_loopback_url(node_url) or options.get("trust_node") is True):
            raise InvalidInput(
                "With only a node_url, that node could read your input and choose what you sign. "
                "Give a deployment (or set PIECEWORK_DEPLOYMENT), so that it is checked against "
                "the chain. If you run the node or trust it that far, pass trust_node=True."
            )
    else:
        deployment = find_deployment(source)
    return Settings(
        deployment=deployment,
        node_url=node_url or (deployment.node_url if deployment else ""),
        wallet=key if isinstance(key, Wallet) else find_wallet(deployment, "client", key),
        prepaid=options.get("prepaid", False),
        sla=options.get("sla", DEFAULT_SLA),
        max_job_cost=options.get("max_job_cost"),
        max_total_cost=options.get("max_total_cost"),
        patience=options.get("patience", DEFAULT_PATIENCE),
    )


def refuse_unknown(options: Mapping[str, object], kind: type) -> None:
    """A misspelt limit must not quietly become the default one."""
    if unknown := options.keys() - kind.__annotations__.keys():
        known = ", ".join(kind.__annotations__)
        raise TypeError(f"There is no option {min(unknown)!r}. The options are {known}.")


def _limit(name: str, given: Tokens | None, default: str, decimals: int) -> int:
    if given is not None:
        return atomic(given, decimals, name)
    variable = f"PIECEWORK_{name.upper()}"
    return atomic(os.environ.get(variable) or default, decimals, variable)
