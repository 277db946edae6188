"""The kinds of operation that the node relays. A new kind takes a row here, and a validator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from piecework.protocol.jobs import MAX_BATCH_LINES

Args = Sequence[Any]


def _signed_lines(lines: Sequence[Args]) -> Args:
    """Return one array of structs, each with its signature as (v, r, s)."""
    return [[(*args, _v_r_s(signature)) for *args, signature in lines]]


def _columns(lines: Sequence[Args]) -> Args:
    """Return one array for each argument."""
    return list(zip(*lines, strict=True))


def _v_r_s(signature: bytes) -> tuple[int, bytes, bytes]:
    # One of the wrong length must still recover to a wrong signer.
    signature = signature if len(signature) == 65 else bytes(65)
    return signature[64], signature[:32], signature[32:64]


@dataclass(frozen=True)
class OpKind:
    batch_function: str | None = None
    batch_args: Callable[[Sequence[Args]], Args] = _signed_lines
    contract: str = "job_registry"
    """An attribute of `Contracts`."""
    gas: int = 250_000
    """Alone in its transaction, with room for a token that costs more than the development one."""
    exit_kind: str | None = None
    """The kind that gets the wallet out again, whose gas is sponsored along with this one's."""
    calls_token: bool = False
    """Then its payer can make it cost more than `gas`, and is charged the excess."""
    droppable: bool = True
    """False where giving up would cost a provider its pay or its reputation."""
    ends_job: bool = False
    """Then a line that one transaction skips would be skipped by a later one too."""
    ends_claim: bool = False
    """Then its gas was reserved by the job's claim, and the job's gas fee pays for it."""

    @property
    def max_lines(self) -> int:
        return MAX_BATCH_LINES if self.batch_function else 1


# By the contract function that takes one operation alone. These names are stored in the outbox.
KINDS = {
    "post": OpKind("postMany", _columns, gas=190_000, exit_kind="cancel", calls_token=True),
    "claim": OpKind("claimMany", calls_token=True),
    "submitAndSettle": OpKind("settleMany", droppable=False, ends_job=True, ends_claim=True),
    "fail": OpKind("failMany", droppable=False, ends_job=True, ends_claim=True),
    "cancel": OpKind("cancelMany", gas=60_000, ends_job=True),
    "reclaim": OpKind("reclaimMany", _columns, ends_job=True, ends_claim=True),
    # A deposit's two exempt withdrawals fit in the gas of its exit.
    "depositWithAuthorization": OpKind(
        gas=200_000, exit_kind="withdrawWithSignature", calls_token=True
    ),
    "withdrawWithSignature": OpKind(gas=150_000, calls_token=True),
    "setIdentity": OpKind(contract="provider_registry"),
    "requestCapacity": OpKind(contract="provider_registry"),
    "setAsks": OpKind(contract="ask_registry"),
}
