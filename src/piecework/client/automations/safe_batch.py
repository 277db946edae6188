"""The file that Safe's Transaction Builder imports. No I/O."""

import json
from collections.abc import Sequence
from typing import Any

from piecework.chain.abi.calls import Call
from piecework.protocol.ids import checksummed, keccak, to_hex

FILE_VERSION = "1.0"


def batch_file(
    calls: Sequence[Call], *, safe: str, chain_id: int, name: str, created_at: int
) -> dict[str, Any]:
    """Return `calls` as one batch, which the Safe executes in order and atomically."""
    batch: dict[str, Any] = {
        "version": FILE_VERSION,
        "chainId": str(chain_id),
        "createdAt": created_at * 1_000,
        "meta": {"name": name, "createdFromSafeAddress": checksummed(safe)},
        "transactions": [
            {"to": checksummed(call.to or ""), "value": str(call.value), "data": to_hex(call.data)}
            for call in calls
        ],
    }
    batch["meta"]["checksum"] = checksum_of(batch)
    return batch


def checksum_of(batch: dict[str, Any]) -> str:
    """Return the checksum, without which the builder warns. It leaves out the batch's name."""
    unnamed = batch | {"meta": batch["meta"] | {"name": None}}
    return to_hex(keccak(_canonical(unnamed).encode()))


def _canonical(value: Any) -> str:
    """Serialise as the builder does: an object is its sorted keys, then each value and a comma."""
    if isinstance(value, dict):
        keys = sorted(value)
        return "{" + _canonical(keys) + "".join(f"{_canonical(value[k])}," for k in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_canonical, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
