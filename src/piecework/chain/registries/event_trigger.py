"""The companion that runs an automation on a log: its calls, and a signer's attestation."""

from piecework.chain.abi.calls import Call
from piecework.chain.proofs.blocks import BlockReceipts
from piecework.chain.proofs.logs import LogPosition, ReceiptLog
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.contract import Contract
from piecework.keys.signer import Signer
from piecework.protocol.signing import attestation_digest

MAX_DATA_WORDS = 32


class EventTrigger(Contract):
    """Builds the event trigger's calls. `line` is the registry's `execute` for the job."""

    def __init__(self, rpc: Rpc, chain_id: int, address: str) -> None:
        super().__init__(rpc, "EventTrigger", address)
        self._chain_id = chain_id

    def run(self, block: BlockReceipts, log: ReceiptLog, line: Call) -> Call:
        """Return the call that proves one of the block's logs. Raises UnprovableBlock."""
        _, tx_index, log_index = log.position
        return self.call("run", tx_index, log_index, line.data, *block.prove(log))

    def run_attested(self, signature: bytes, log: ReceiptLog, line: Call) -> Call:
        r, s, v = signature[:32], signature[32:64], int.from_bytes(signature[64:])
        entry = (log.emitter, list(log.topics), data_words(log))
        return self.call("runAttested", log.position.packed, log.time, line.data, v, r, s, entry)

    def attest(self, signer: Signer, log: ReceiptLog) -> bytes:
        """Sign a log for every job that names the signer. Its block must be final.

        A reorg can move a log, which could then be signed and run a second time.
        """
        message = (log.position.packed, log.time, log.emitter, log.topics, data_words(log))
        return signer.sign(attestation_digest(self._chain_id, self.address, *message))

    async def used(self, job_id: int, position: LogPosition, block: int | str = "latest") -> bool:
        return bool(await self.read("used", job_id, position.packed, block=block))


def data_words(log: ReceiptLog) -> list[bytes]:
    """Return the words of a log's data that a job can read."""
    count = min(len(log.data) // 32, MAX_DATA_WORDS)
    return [log.data[32 * index : 32 * index + 32] for index in range(count)]
