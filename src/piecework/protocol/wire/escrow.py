"""The key that open orders are sealed to, and its release to whoever claims one."""

import hashlib
from typing import Annotated, Literal, Self

from pydantic import Field

from piecework.protocol.container import WRAP_SIZE
from piecework.protocol.wire.base import Base64, Bytes32, Hash, Int, PublicKey, Signature, Wire


class KeyEvidence(Wire):
    """A digest of the key. It is not an attestation: anyone can compute it."""

    type: Literal["static-coordinator-v1"] = "static-coordinator-v1"
    report_data: str
    debug: bool = False
    release: int = 1

    @classmethod
    def of(cls, key: bytes) -> Self:
        return cls(report_data=hashlib.sha256(key + b"vorq-coordinator-escrow-v1").hexdigest())


class EscrowKey(Wire):
    escrow_public_key: PublicKey
    issued_at: int
    """The time of this response, by the wall clock."""
    evidence: KeyEvidence


class ReleaseRequest(Wire):
    job_id: Hash
    seed_wrap: Annotated[Base64, Field(min_length=WRAP_SIZE, max_length=WRAP_SIZE)]
    ct_hash: Bytes32
    response_pubkey: PublicKey
    issued_at: Int
    signature: Signature


class Released(Wire):
    dek_sealed: Base64
    """The task's key, sealed to `response_pubkey`."""
