"""The tasks of `compute:` calls: sealed now, kept by the node, and posted by the account later."""

import hmac
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import cast

from piecework.automation.state import AutomationState
from piecework.client.asynchronous import AsyncClient
from piecework.client.automations.source_record import record_in, task_key
from piecework.client.orders import Draft, default_lifetime
from piecework.client.retries import retry_transient
from piecework.client.settings import JobOptions
from piecework.conditions import SealedOrder
from piecework.conditions.compute_calls import posted_orders
from piecework.conditions.job import Compute, Job
from piecework.protocol.container import result_key_of
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import cid_of
from piecework.protocol.jobs import Order
from piecework.protocol.wire.automations import AutomationContainer, ContainerKept
from piecework.protocol.wire.base import MAX_INLINE_BYTES


class TaskClient(AsyncClient):
    """Seals and stores tasks: the only part of the automations client that needs a node."""

    async def seal(self, compute: Compute, account: str) -> Draft:
        """Seal a task for a job that `account` will own. Its result is sealed to this wallet."""
        options = cast(JobOptions, compute.options)
        try:
            draft = await self._draft_for(account, compute.model, compute.input, options)
        except InvalidInput as error:
            raise compute.place.error(str(error)) from None
        if len(draft.container) > MAX_INLINE_BYTES:
            raise compute.place.error(f"The input is over the limit of {MAX_INLINE_BYTES:,} bytes.")
        return draft

    def fingerprint(self, compute: Compute, account: str) -> str:
        """Return a digest of the task. It is public, so it is keyed to keep the input secret."""
        options = {name: value for name, value in compute.options.items() if name != "expires_in"}
        task = [
            "task fingerprint 1",
            account,
            compute.model,
            compute.input,
            sorted(options.items()),
        ]
        key = bytes(result_key_of(self._config.wallet))
        return hmac.digest(key, json.dumps(task).encode(), "sha256")[:16].hex()

    async def reserve(self, drafts: tuple[Draft, ...]) -> None:
        """Count the tasks against the spending limits: all of them, or none."""
        limiter = await self._connected()
        try:
            for draft in drafts:
                limiter.reserve(draft.job_id, draft.escrow, draft.fees)
        except BaseException:
            self.release(drafts)
            raise

    def release(self, drafts: tuple[Draft, ...]) -> None:
        if self._limiter is not None:
            for draft in drafts:
                self._limiter.release(draft.job_id)

    async def upload(self, draft: Draft) -> None:
        """Upload a task. The node keeps it for minutes, or longer once an automation names it."""
        await self._node.upload(draft.container, "input")

    async def confirm(self, automation_id: int, draft: Draft) -> None:
        """Wait until the node confirms that it keeps the task for the automation's lifetime."""
        path = f"/v1/automations/{automation_id}/containers"
        body = AutomationContainer(container=draft.container)
        await retry_transient(
            lambda: self._node.call("POST", path, ContainerKept, body=body, held_secs=60),
            self._config.patience,
        )


@dataclass
class ComputeOrders:
    """A job's compute orders."""

    sealed: list[SealedOrder] = field(default_factory=list)
    """One for each `compute:` call."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    new: list[Draft] = field(default_factory=list, repr=False)
    """Those that the node does not have yet."""


async def orders_for(
    job: Job,
    account: str,
    tasks: Callable[[], TaskClient],
    present: AutomationState | None = None,
    reseal: bool | None = None,
) -> ComputeOrders:
    """Seal the job's tasks, except those that `present` already has, unless `reseal`."""
    orders, unused, recorded = ComputeOrders(), [], {}
    if job.computes and present and not reseal:
        unused = [order for order in posted_orders(present.definition) if order.lifetime]
        recorded = record.tasks if (record := record_in(present.metadata)) else {}
    for compute in job.computes:
        fingerprint = tasks().fingerprint(compute, account)
        order = next((o for o in unused if recorded.get(task_key(o.order.c)) == fingerprint), None)
        if order is None:
            draft = await tasks().seal(compute, account)
            unrecorded = [o for o in unused if task_key(o.order.c) not in recorded]
            order = next((o for o in unrecorded if _looks_like(o.order, draft, compute)), None)
            if order is None:
                order = SealedOrder(draft.order, cid_of(draft.container), draft.escrow, 0)
                orders.new.append(draft)
            elif reseal is None:
                raise compute.place.error(
                    "An earlier version sealed this task, so only its provider can tell whether "
                    "the input is still the same. If it is, add --no-reseal. If not, add "
                    "--reseal, which gives the compute job a new id. Nothing was sent."
                )
        unused = [other for other in unused if other != order]
        lifetime = compute.options.get("expires_in", default_lifetime(order.order.sla_secs))
        orders.sealed.append(replace(order, lifetime=lifetime))
        orders.fingerprints[task_key(order.order.c)] = fingerprint
    return orders


def _looks_like(order: Order, draft: Draft, compute: Compute) -> bool:
    """Return whether the order's public terms fit the file. Prices are not the file's."""
    terms = ("model_id", "sla_secs", "units_in", "units_out")
    same = all(getattr(order, term) == getattr(draft.order, term) for term in terms)
    return same and compute.options.get("provider", 0) in (0, order.designated)
