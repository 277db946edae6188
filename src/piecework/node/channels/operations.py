"""The outbox's operations for channels. The first argument of each is the contract to call."""

from collections.abc import Iterable
from typing import Any

from piecework.node.relay.outbox_queries import Operation
from piecework.protocol.channels.signing import ChannelConfig
from piecework.protocol.wire.channels import ChannelClaim


def on_channels(kind: str, channel_ids: Iterable[str], *args: Any) -> Operation:
    """Return an operation that is sent only while no other on these channels is in flight."""
    return Operation(kind, args, subject=" ".join(channel_ids))


def channel_ids_of(operation: Operation) -> list[str]:
    return (operation.subject or "").split()


def close_operation(channel_id: str, config: ChannelConfig) -> Operation:
    return on_channels("channelClose", [channel_id], config.receiver, config.values)


def claim_args(claim: ChannelClaim) -> tuple[list[Any], bytes]:
    """Return the arguments of the escrow's `claimWithSignature`."""
    rows = [((row.config.values, row.ceiling), row.signature, row.total) for row in claim.rows]
    return rows, claim.signature
