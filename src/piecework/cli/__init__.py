"""The `piecework` command.

Every command is registered by name and imports what is heavy inside its function, so that `--help`
answers at once.
"""

import io
import os
import sys
from collections.abc import Sequence

from cyclopts import App, Parameter

from piecework.cli.output import note
from piecework.protocol.errors import PieceworkError

INTERRUPTED = 130
PIPE_CLOSED = 141

_COMMANDS = {
    "demo": ("demo:demo", "Search a text file by meaning, as paid jobs through a real escrow."),
    "dev": ("dev:dev", "Run a chain, a node, a worker and a keeper on this machine."),
    "compute": ("compute:app", "Submit compute jobs, and read or cancel them."),
    "batch": ("batch:app", "Run a file of OpenAI requests, as one paid job for each line."),
    "automation": ("automation:app", "Create and manage jobs that run when a condition holds."),
    "balance": ("balance:app", "Show, fill or empty your prepaid balance."),
    "gateway": ("gateway:gateway", "Serve OpenAI's API on this machine, paid from your wallet."),
    "node": ("node:node", "Run a node: the API, the indexer and the relayer."),
    "worker": ("worker:worker", "Serve jobs as a provider."),
    "publish-box-key": ("box_key:publish_box_key", "Publish the box key of a vorqd provider."),
    "keeper": ("keeper:keeper", "Run automations for their rewards."),
    "admin": ("admin:app", "Curate providers, models and fees, straight on the chain."),
    "completion": ("completion:completion", "Print a completion script for bash, zsh or fish."),
}

app = App(
    name="piecework",
    help="Paid jobs on any EVM chain.",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
for _place, (_name, (_target, _summary)) in enumerate(_COMMANDS.items()):
    app.command(f"piecework.cli.{_target}", name=_name, help=_summary, sort_key=_place)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that cannot show a character must not cost the user a paid result.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes again on its way out, and would complain of the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (PieceworkError, OSError) as error:
        note(f"error: {_describe(error)}")
        return 1
    return status if isinstance(status, int) else 0


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) or type(error).__name__
