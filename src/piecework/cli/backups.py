"""`piecework backup` and `piecework restore`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from piecework.cli.options import Json
from piecework.cli.output import print_json, progress, say
from piecework.protocol.errors import InvalidInput

Folder = Annotated[Path, Parameter(name="--dir", help="The node's --dir.")]
DatabaseUrl = Annotated[str | None, Parameter(help="The node's --database, if it has one.")]
Blobs = Annotated[str | None, Parameter(help="The node's --blobs, if it has any.")]


def backup(
    target: Path,
    /,
    *,
    folder: Folder,
    database: DatabaseUrl = None,
    blobs: Blobs = None,
    json: Json = False,
) -> None:
    """Copy a node's database, blobs and escrow keys.

    Parameters
    ----------
    target
        The folder to make. It must not exist.
    """
    from piecework.node.settings import NodeSettings
    from piecework.ops.backup import back_up

    settings = NodeSettings.from_environment(database=database, blobs=blobs)
    with progress("Copying the node's state") as advance:
        made = back_up(settings, folder / "node", target, advance)
    if json:
        print_json(made.model_dump(exclude={"format", "digests"}))
    elif made.blob_files is None:
        say(f"{target} has the node as of block {made.block}, without the blobs in its bucket.")
    else:
        say(f"{target} has the node as of block {made.block}, with {made.blob_files:,} blob files.")


async def restore(
    source: Path | None = None,
    /,
    *,
    folder: Folder,
    database: DatabaseUrl = None,
    blobs: Blobs = None,
    in_place: bool = False,
    json: Json = False,
) -> None:
    """Restore a backup for a node that is stopped.

    Parameters
    ----------
    source
        A folder that `piecework backup` made.
    in_place
        Take no backup: make a database safe that was restored by other means, such as pg_restore.
    """
    from piecework.node.settings import NodeSettings
    from piecework.ops import backup as backups

    if in_place == (source is not None):
        raise InvalidInput("Name a backup or give --in-place, and not both.")
    settings = NodeSettings.from_environment(database=database, blobs=blobs)
    made_at = None
    with progress("Restoring the node's state") as advance:
        if source is None:
            withdrawn = await backups.restore_in_place(settings, folder / "node")
        else:
            made, withdrawn = await backups.restore(source, settings, folder / "node", advance)
            made_at = made.made_at

    operations, batches = withdrawn
    if json:
        print_json(
            {"made_at": made_at, "operations_dropped": operations, "batches_stopped": batches}
        )
        return
    if made_at is not None:
        say(f"Restored the backup of {datetime.fromtimestamp(made_at, UTC):%Y-%m-%d %H:%M} UTC.")
    say(
        f"So that nothing is paid for twice, {operations:,} queued operation(s) were dropped, and "
        f"{batches:,} batch(es) will post no more lines. The node can be started."
    )
