"""The tasks of `compute:` calls: sealed now, kept by the node, and posted by the account later."""

from typing import cast

from piecework.client.asynchronous import AsyncClient
from piecework.client.orders import Draft
from piecework.client.patience import patiently
from piecework.client.settings import JobOptions
from piecework.conditions.job import Compute
from piecework.protocol.errors import InvalidInput
from piecework.protocol.wire.automations import AutomationContainer, ContainerKept
from piecework.protocol.wire.base import MAX_INLINE_BYTES


class Tasks(AsyncClient):
    """The only part of the owner's side that needs a node."""

    async def seal(self, compute: Compute, account: str) -> Draft:
        """The job will be the account's, and its result is sealed to this wallet."""
        options = cast(JobOptions, compute.options)
        try:
            draft = await self._draft_for(account, compute.model, compute.input, options)
        except InvalidInput as error:
            raise compute.place.error(str(error)) from None
        if len(draft.container) > MAX_INLINE_BYTES:
            raise compute.place.error(f"The input is over the limit of {MAX_INLINE_BYTES:,} bytes.")
        return draft

    async def reserve(self, drafts: tuple[Draft, ...]) -> None:
        """Count them against the spending limits: all of them, or none."""
        budget = await self._connected()
        try:
            for draft in drafts:
                budget.reserve(draft.job_id, draft.escrow, draft.fees)
        except BaseException:
            self.release(drafts)
            raise

    def release(self, drafts: tuple[Draft, ...]) -> None:
        if self._budget is not None:
            for draft in drafts:
                self._budget.release(draft.job_id)

    async def upload(self, draft: Draft) -> None:
        """The node keeps it for minutes, and for longer once an automation names it."""
        await self._link.upload(draft.container, "input")

    async def confirm(self, automation_id: int, draft: Draft) -> None:
        """Returns once the node keeps it for as long as the automation needs it."""
        path = f"/v1/automations/{automation_id}/containers"
        body = AutomationContainer(container=draft.container)
        await patiently(
            lambda: self._link.call("POST", path, ContainerKept, body=body, held_secs=60),
            self._settings.patience,
        )
