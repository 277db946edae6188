"""Options that many commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

Json = Annotated[bool, Parameter(name="--json", help="Print JSON, and nothing else, on stdout.")]

Direct = Annotated[
    bool,
    Parameter(help="Send the transaction from your wallet, which pays its gas. It needs no node."),
]

MetricsPort = Annotated[
    int | None,
    Parameter(
        env_var="PIECEWORK_METRICS_PORT",
        help="Serve /metrics for Prometheus, /readyz and /healthz on this port.",
    ),
]
MetricsHost = Annotated[
    str, Parameter(env_var="PIECEWORK_METRICS_HOST", help="The address for --metrics-port.")
]

# It arrives as it was typed, because a Path would turn `./-` into `-`, which is standard input.
# Path is in the union only so that shells complete file names.
if TYPE_CHECKING:
    FileName = str
else:
    FileName = str | Path
