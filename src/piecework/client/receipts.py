"""The receipt that a provider signs for each call over a channel, and how anyone checks one."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from pydantic import ValidationError

from piecework.chain.deployment import Deployment, find_deployment
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.client.errors import InvalidReceipt
from piecework.keys.wallet import signer_of
from piecework.protocol.channels.messages import Amount
from piecework.protocol.channels.signing import CallReceipt
from piecework.protocol.ids import to_hex
from piecework.protocol.wire.base import Bytes32, Hash, Signature, Uint32, Wire


class _ReceiptJson(Wire):
    channel_id: Hash
    request_id: Bytes32
    provider_id: Uint32
    model: str
    request_hash: Bytes32
    response_hash: Bytes32
    units_in: Uint32
    units_out: Uint32
    charge: Amount
    signature: Signature


@dataclass(frozen=True, slots=True)
class SignedReceipt(CallReceipt):
    signature: bytes

    def to_json(self) -> dict[str, Any]:
        """Return the receipt with its bytes in hex. `charge` is in atomic units."""
        values = ((each.name, getattr(self, each.name)) for each in fields(self))
        return {name: to_hex(v) if isinstance(v, bytes) else v for name, v in values}

    @classmethod
    def from_json(cls, document: Any) -> Self:
        try:
            return cls(**dict(_ReceiptJson.model_validate(document)))
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"])) or "form"
            raise InvalidReceipt(f"That is not a call's receipt: its {place} is wrong.") from None


async def verify_receipt(
    receipt: SignedReceipt | Mapping[str, Any],
    deployment: Deployment | str | None = None,
    *,
    request: bytes | None = None,
    response: bytes | None = None,
) -> SignedReceipt:
    """Return the receipt if the provider's present operator signed it, or raise `InvalidReceipt`.

    This needs no key and no node. `request` and `response` are checked against its hashes.
    """
    signed = receipt if isinstance(receipt, SignedReceipt) else SignedReceipt.from_json(receipt)
    for name, content in (("request", request), ("response", response)):
        digest = getattr(signed, f"{name}_hash")
        if content is not None and hashlib.sha256(content).digest() != digest:
            raise InvalidReceipt(f"The receipt is for another {name}.")
    found = find_deployment(deployment)
    rpc = Rpc.of(found)
    try:
        contracts = Contracts(rpc, found)
        if contracts.channels is None:
            raise InvalidReceipt("The deployment has no channel contracts, and so no receipts.")
        operator = await contracts.provider_registry.read("operatorOf", signed.provider_id)
    finally:
        await rpc.aclose()
    if signer_of(contracts.channels.domains.receipt(signed), signed.signature) != operator:
        raise InvalidReceipt(
            f"The receipt is not signed by the present operator of provider {signed.provider_id}."
        )
    return signed
