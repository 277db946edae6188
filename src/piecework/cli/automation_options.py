"""What the `piecework automation` commands share: job files, and who signs."""

import json as jsonlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import piecework
from piecework.cli.options import FileName
from piecework.cli.output import note, print_fields, print_json
from piecework.cli.textfile import STDIN, read_text
from piecework.protocol.errors import InvalidInput

if TYPE_CHECKING:
    from piecework import AsyncAutomations, Plan
    from piecework.conditions import Job

AutomationId = Annotated[int, Parameter(name="ID", help="The automation's id.")]
File = Annotated[
    FileName, Parameter(allow_leading_hyphen=True, help="A job file, YAML or JSON. `-` is stdin.")
]
Settings = Annotated[
    tuple[str, ...],
    Parameter(name="--set", help="name=value, for one of the file's params. Repeat it for more."),
]
Salt = Annotated[
    str | None, Parameter(help="Any word. With the owner, it fixes the address of an account.")
]
Owner = Annotated[str | None, Parameter(name="--from", help="For this address, and not the key's.")]
Hosts = Annotated[
    tuple[str, ...],
    Parameter(name="--allow-host", help="A host that outside values may be fetched from."),
]


@Parameter(name="*")
@dataclass(frozen=True)
class Signing:
    """By the key, or later by a Safe.

    Parameters
    ----------
    owner
        The Safe that --unsigned writes for.
    unsigned
        Write a file for Safe's Transaction Builder instead of sending. It needs no key.
    output
        Where --unsigned writes. The default is stdout.
    """

    owner: Annotated[str | None, Parameter(name="--from")] = None
    unsigned: bool = False
    output: Path | None = None

    def checked_owner(self) -> str | None:
        if self.unsigned != (self.owner is not None):
            raise InvalidInput("--from and --unsigned go together: a key signs only for itself.")
        if self.output is not None and not self.unsigned:
            raise InvalidInput("--output is where --unsigned writes. Add --from and --unsigned.")
        return self.owner

    async def write(self, client: "AsyncAutomations", plan: "Plan", json: bool) -> None:
        batch = await client.safe_batch(plan)
        self.write_batch(batch, json, account=plan.account, warnings=plan.warnings)

    def write_batch(
        self, batch: dict[str, Any], json: bool, warnings: tuple[str, ...] = (), **facts: str | None
    ) -> None:
        if self.output is None:
            print_json(batch)
        else:
            self.output.expanduser().write_text(jsonlib.dumps(batch, indent=2) + "\n", "utf-8")
            written = {"file": str(self.output), **facts}
            if json:
                print_json(written | ({"warnings": warnings} if warnings else {}))
            else:
                print_fields(written)
        if not batch["transactions"]:
            note("There is nothing to change, so the batch is empty.")
            return
        account = f" The account is {facts['account']}." if facts.get("account") else ""
        note(f"Nothing was sent. Import the file in the Safe's Transaction Builder.{account}")


BY_KEY = Signing()


def connect(**options: Any) -> "AsyncAutomations":
    return piecework.AsyncAutomations(report=note, **options)


def job_in(file: str, settings: tuple[str, ...]) -> "Job":
    from piecework.conditions import MAX_FILE_BYTES, read_job

    values: dict[str, str] = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not (name and equals):
            raise InvalidInput("--set takes name=value, such as --set amount=100.")
        if name in values:
            raise InvalidInput(f"--set gives {name} twice. Give it once.")
        values[name] = value
    text = read_text(file, max_bytes=MAX_FILE_BYTES)
    return read_job(text, values=values, file="standard input" if file == STDIN else file)
