"""Loads automations' states and runs from the logs, for callers that keep no index."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from piecework.automation.state import AutomationState, RunRecord, fold, id_in, runs_in
from piecework.chain.abi.events import Event
from piecework.chain.deployment import Deployment
from piecework.chain.errors import ChainUnreachable, RateLimited, RpcError
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.blocks import head_height
from piecework.chain.rpc.client import Rpc
from piecework.protocol.ids import to_hex

_IDS_AT_ONCE = 200


@dataclass(frozen=True, slots=True)
class History:
    job: AutomationState
    runs: list[RunRecord]
    events: list[Event]


async def load(rpc: Rpc, deployment: Deployment, job_id: int) -> History | None:
    """Return an automation's history, or None if there is no such automation."""
    found = await _Search(rpc, deployment).histories([job_id], await head_height(rpc))
    return next(iter(found), None)


async def load_all(rpc: Rpc, deployment: Deployment, owner: str | None = None) -> list[History]:
    """Return the history of every automation, or of those of `owner`, oldest first."""
    search, head = _Search(rpc, deployment), await head_height(rpc)
    topics = [search.registry.topic("Created"), None, owner and _topic(int(owner, 16))]
    ids = [event.args["id"] for event in await search.events(topics, head)]
    histories = []
    for at in range(0, len(ids), _IDS_AT_ONCE):
        histories += await search.histories(ids[at : at + _IDS_AT_ONCE], head)
    return histories


class _Search:
    def __init__(self, rpc: Rpc, deployment: Deployment) -> None:
        self._rpc = rpc
        self._contracts = Contracts(rpc, deployment)
        self._first_block = deployment.deployed_block
        self.registry = self._contracts.automation_registry

    async def histories(self, ids: Sequence[int], head: int) -> list[History]:
        by_id: dict[int | None, list[Event]] = {job_id: [] for job_id in ids}
        for event in await self.events([None, list(map(_topic, ids))], head):
            by_id.get(id_in(event), []).append(event)
        return [
            History(reduce(fold, events[1:], fold(None, events[0])), runs_in(events), events)
            for events in by_id.values()
            if events
        ]

    async def events(self, topics: Sequence[object], head: int) -> list[Event]:
        """Return the matching events, halving the block range whenever the endpoint rejects it."""
        events: list[Event] = []
        first, span = self._first_block, head + 1
        while first <= head:
            last = min(head, first + span - 1)
            query = {"address": self.registry.address, "topics": topics}
            try:
                logs = await self._rpc.call(
                    "eth_getLogs", query | {"fromBlock": hex(first), "toBlock": hex(last)}
                )
            except (RpcError, ChainUnreachable) as error:
                if first == last or isinstance(error, RateLimited):
                    raise
                span = (last - first + 1) // 2
                continue
            events += filter(None, map(self._contracts.decode, logs))
            first, span = last + 1, span * 5 // 4 + 1
        return sorted(events, key=lambda event: (event.block, event.log_index))


def _topic(number: int) -> str:
    return to_hex(number.to_bytes(32))
