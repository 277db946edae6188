"""How operations of one kind become one call, and how to read each one's fate from its logs."""

from collections.abc import Sequence
from dataclasses import dataclass

from piecework.chain.registries.contracts import Call, Contract, Contracts, Event, error_name
from piecework.node.relay.outbox_queries import Operation
from piecework.protocol.jobs import MAX_BATCH_LINES


@dataclass(frozen=True)
class Kind:
    contract: str = "job_registry"
    batch_function: str | None = None
    sheddable: bool = True
    """False where giving up would cost a provider its pay or its reputation."""
    ends_job: bool = False
    """Then a line that one transaction skips would be skipped by a later one too."""

    @property
    def max_lines(self) -> int:
        return MAX_BATCH_LINES if self.batch_function else 1


# By the function that takes one operation alone. These names are stored in the outbox.
KINDS = {
    "post": Kind(batch_function="postMany"),
    "claim": Kind(batch_function="claimMany"),
    "submitAndSettle": Kind(batch_function="settleMany", sheddable=False, ends_job=True),
    "fail": Kind(batch_function="failMany", sheddable=False, ends_job=True),
    "cancel": Kind(batch_function="cancelMany", ends_job=True),
    "reclaim": Kind(batch_function="reclaimMany", ends_job=True),
    "depositWithAuthorization": Kind(),
    "withdrawWithSignature": Kind(),
    "setIdentity": Kind("provider_registry"),
    "requestCapacity": Kind("provider_registry"),
    "setAsks": Kind("ask_registry"),
}


@dataclass(frozen=True)
class Landed:
    tx_hash: str
    block: int


@dataclass(frozen=True)
class Declined:
    """The chain refuses the operation."""

    reason: str
    raw: bytes | None = None
    message: str | None = None

    @classmethod
    def from_revert(cls, data: bytes, message: str | None = None) -> "Declined":
        name = error_name(data)
        return cls(name) if name else cls("unknown", data, message)


@dataclass(frozen=True)
class Unsent:
    """The node gave up before anything was broadcast."""

    code: str
    message: str


Outcome = Landed | Declined | Unsent

# `setAsks` skips a snapshot silently, so this refusal has no contract error to take its name from.
SNAPSHOT_SKIPPED = Declined("SnapshotSkipped")


def call_for(contracts: Contracts, operations: Sequence[Operation]) -> Call:
    """A lone operation takes its single entry point, which is cheaper than a batch of one."""
    name = operations[0].kind
    kind = KINDS[name]
    contract: Contract = getattr(contracts, kind.contract)
    lines = [operation.args for operation in operations]
    if len(lines) == 1:
        return contract.call(name, *lines[0])

    assert kind.batch_function is not None
    if name == "post":
        return contract.call(kind.batch_function, *zip(*lines, strict=True))
    if name == "reclaim":
        return contract.call(kind.batch_function, [job_id for (job_id,) in lines])
    return contract.call(kind.batch_function, [(*args, _v_r_s(sig)) for *args, sig in lines])


def _v_r_s(sig: bytes) -> tuple[int, bytes, bytes]:
    """A signature as a batch takes it. One of the wrong length stays a wrong signer."""
    if len(sig) != 65:
        sig = bytes(65)
    return sig[64], sig[:32], sig[32:64]


def skipped_lines(kind: str, events: Sequence[Event]) -> dict[int, Declined]:
    """By line, from the events of a transaction that succeeded."""
    if kind == "setAsks":
        return {} if any(e.name == "AsksPublished" for e in events) else {0: SNAPSHOT_SKIPPED}
    return {
        event.args["index"]: Declined.from_revert(event.args["reason"])
        for event in events
        if event.name in ("PostSkipped", "LineSkipped")
    }
