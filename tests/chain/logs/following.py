"""A sink in memory, and a change on chain that is easy to tell in it."""

from piecework.chain.logs.checksums import VerifiedBlock, checksum_of
from tests.support import eventually

LOGS = "eth_getLogs"
BLOCK = "eth_getBlockByNumber"


class ListSink:
    def __init__(self, kept=1_000):
        self.events = []
        self.rollbacks = []
        self._checkpoints = []
        self._kept = kept
        self.mark = None

    async def checkpoints(self):
        return list(self._checkpoints)

    async def checksum_at(self, block):
        if any(each.number == block for each in self._checkpoints):
            return checksum_of(event for event in self.events if event.block <= block)
        return None

    async def last_verified(self):
        return self.mark

    async def mark_verified(self, mark):
        self.mark = mark

    async def apply(self, events, upto):
        self.events += events
        self._checkpoints = [upto, *self._checkpoints][: self._kept]

    async def rollback(self, to):
        last = -1 if to is None else to.number
        self.rollbacks.append(to)
        self.events = [event for event in self.events if event.block <= last]
        self._checkpoints = [each for each in self._checkpoints if each.number <= last]
        if self.mark is not None and self.mark.block > last:
            self.mark = to and VerifiedBlock(last, checksum_of(self.events))

    @property
    def fees(self):
        """What `set_fee` has set, leaving out the fee of the deployment."""
        return [event.args["feeBps"] for event in self.events if "feeBps" in event.args][1:]


async def set_fee(chain, bps):
    return (await chain.curate(chain.contracts.job_registry.call("setFees", bps, 0))).block


async def becomes(follower, reason):
    await eventually(lambda: follower.status.reason == reason)
