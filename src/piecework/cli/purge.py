"""`piecework purge`."""

from piecework.cli.backups import Blobs, DatabaseUrl, Folder
from piecework.cli.options import Json, RpcUrl
from piecework.cli.output import print_json, print_table, progress, say


async def purge(
    *,
    folder: Folder,
    database: DatabaseUrl = None,
    blobs: Blobs = None,
    rpc_url: RpcUrl = None,
    wallet: str | None = None,
    automations: bool = False,
    dry_run: bool = False,
    json: Json = False,
) -> None:
    """Delete a node's blobs that nobody has paid for.

    Parameters
    ----------
    wallet
        Only this wallet's.
    automations
        Also the unpaid tasks over 1 MiB of pending automations, whose jobs then cannot be run.
    dry_run
        Say what would be deleted, and delete nothing.
    """
    from piecework.chain.deployment import find_deployment
    from piecework.chain.settings import ChainSettings
    from piecework.node.settings import NodeSettings
    from piecework.ops import purge as purging
    from piecework.protocol.ids import parse_address

    settings = NodeSettings.from_environment(database=database, blobs=blobs)
    deployment = find_deployment(state_dir=folder, rpc_url=rpc_url)
    with progress("Looking for unpaid blobs") as advance:
        purged = await purging.purge(
            deployment,
            settings,
            folder / "node",
            advance,
            confirmations=ChainSettings.from_environment().confirmations,
            wallet=None if wallet is None else parse_address(wallet),
            tasks=automations,
            dry_run=dry_run,
        )

    count, size = sum(each.blobs for each in purged), sum(each.size for each in purged)
    if json:
        wallets = [{"wallet": w, "blobs": n, "bytes": b} for w, n, b in purged]
        print_json({"dry_run": dry_run, "blobs": count, "bytes": size, "wallets": wallets})
        return
    if purged:
        print_table(("Wallet", "Blobs", "Bytes"), [(w, f"{n:,}", f"{b:,}") for w, n, b in purged])
    say(f"{'Would delete' if dry_run else 'Deleted'} {count:,} unpaid blob(s) of {size:,} bytes.")
