"""The demo's automation: it tips the provider when one of the demo's jobs settles."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from piecework.chain.deployment import Deployment
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.client.automations.asynchronous import AsyncAutomations
from piecework.client.automations.errors import AutomationRefused, AutomationTimeout
from piecework.client.automations.views import Automation
from piecework.client.errors import InsufficientFunds
from piecework.client.orders import Draft
from piecework.conditions import JobFileError
from piecework.protocol.errors import PieceworkError
from piecework.protocol.money import parse_amount
from piecework.runtime.tasks import clean_up

TIP = "0.01"
REWARD = "0.01"


@dataclass(frozen=True)
class Tip:
    job_id: str
    payee: str
    amount: int
    fee: int
    automation_id: int


class TipAutomation:
    """The demo's automation. It is deleted if it is still pending when the block ends."""

    def __init__(
        self, deployment: Deployment, automations: AsyncAutomations, report: Callable[[str], None]
    ) -> None:
        self._deployment = deployment
        self._automations = automations
        self._report = report
        self._ended = False
        self.tip: Tip | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.tip is None or self._ended:
            return
        try:
            with suppress(AutomationRefused):  # A keeper has ended it.
                await clean_up(self._automations.delete(self.tip.automation_id))
        except PieceworkError as error:
            command = f"piecework automation delete {self.tip.automation_id}"
            self._report(f"{error} `{command}` returns the automation's money.")

    async def create_for(self, draft: Draft) -> None:
        """Create the automation, for a job that is about to be posted."""
        automations, token = self._automations, self._deployment.contracts.usdc
        async with Rpc(self._deployment.rpc_url) as rpc:
            providers = Contracts(rpc, self._deployment).provider_registry
            payee = await providers.read("operatorOf", draft.order.designated)
        amount = parse_amount(TIP, await automations.decimals())
        job = {
            "name": "tip the provider",
            "labels": ["demo"],
            "duration": "1h",
            "reward": REWARD,
            "fund": [{"token": token, "amount": TIP}],
            "when": f'job("{draft.job_id}").settled',
            "calls": [
                {"to": token, "function": "transfer(address,uint256)", "args": [payee, amount]}
            ],
        }
        try:
            plan = await automations.plan_create(job)
            sent = await automations.send(plan)
        except (InsufficientFunds, AutomationRefused, JobFileError) as error:
            # A compute client needs no native currency, so many have none.
            self._report(f"The demo goes on without its automation. {error}")
            return
        assert sent.automation_id is not None
        self.tip = Tip(draft.job_id, payee, amount, plan.fee, sent.automation_id)

    async def outcome(self, timeout: float) -> Automation | None:
        """Wait for a keeper to run it after the job has settled, or else run it from the wallet."""
        if self.tip is None:
            return None
        automations, automation_id = self._automations, self.tip.automation_id
        try:
            automation = await automations.wait(automation_id, timeout=timeout)
        except AutomationTimeout:
            self._report(f"No keeper ran the automation in {timeout:g} s, so the demo runs it.")
            with suppress(AutomationRefused):  # A keeper ran it after all.
                await automations.execute(automation_id)
                await automations.withdraw()
            automation = await automations.get(automation_id)
        self._ended = automation.ended
        return automation if automation.ended else await automations.delete(automation_id)
