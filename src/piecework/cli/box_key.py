"""`piecework publish-box-key`."""

from piecework.cli.options import Json
from piecework.cli.output import print_fields, print_json, progress
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import to_hex


async def publish_box_key(*, json: Json = False) -> None:
    """Publish a provider's box key, for a daemon such as vorqd that does not do so itself."""
    from piecework.chain.deployment import find_deployment
    from piecework.keys.keystore import find_wallet
    from piecework.nodeapi import NodeClient
    from piecework.protocol.wire.ops import Relayed, SetIdentityOp
    from piecework.worker.settings import WorkerSettings

    secret = WorkerSettings.from_environment().parse_box_key()
    if secret is None:
        raise InvalidInput("Set PIECEWORK_BOX_KEY to the daemon's secret box key, in hex.")
    box_key = bytes(secret.public_key)
    deployment = find_deployment()
    wallet = find_wallet(deployment, "provider")

    async with NodeClient(deployment.node_url, wallet, role="provider") as link:

        def signed(at: int) -> SetIdentityOp:
            signature = wallet.sign(link.domains.set_identity(box_key, b"", at))
            return SetIdentityOp(box_key=box_key, evidence=b"", issued_at=at, signature=signature)

        with progress("Publishing"):
            provider_id = (await link.session()).provider_id
            tx_hash = link.parse(Relayed, await link.relay_dated(signed)).tx_hash
    report = {"provider_id": provider_id, "box_key": to_hex(box_key), "transaction": tx_hash}
    (print_json if json else print_fields)(report)
