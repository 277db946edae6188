"""The client. `Client` runs this same class on a loop of its own."""

import asyncio
import builtins
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack

from piecework.client import inputs, orders
from piecework.client.batch import commands as batches
from piecework.client.batch.buyer import Buyer
from piecework.client.batch.reports import BatchCancellation, BatchPlan, BatchSummary
from piecework.client.containers import Containers
from piecework.client.direct import Direct, suggesting_direct
from piecework.client.errors import ResultRejected, WaitTimeout
from piecework.client.funds import Funds
from piecework.client.inputs import ModelInput, Tokens, whole_number
from piecework.client.job_waiter import JobWaiter, concerning, unknown_job
from piecework.client.market import Demand, Market
from piecework.client.orders import Draft, Submitted
from piecework.client.posting import OrderPoster
from piecework.client.results import Chat, Embeddings, Result
from piecework.client.settings import (
    ClientOptions,
    DeploymentSource,
    JobOptions,
    refuse_unknown,
    settings_of,
)
from piecework.client.spending_limit import Budget
from piecework.client.verification import Witness
from piecework.nodeapi import BadAnswer, NodeClient, NotFound
from piecework.protocol.container import commitment_of, result_key_of, seal_container
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import job_id_of, parse_address, parse_job_id
from piecework.protocol.jobs import Order, State
from piecework.protocol.payloads import Task, units_in_of
from piecework.protocol.wire.discovery import Balances, ChainInfo, Model
from piecework.protocol.wire.jobs import Job, Jobs, Receipt
from piecework.runtime.coalesce import Coalescer

R = TypeVar("R", bound=Result)

DEFAULT_EMBEDDER = "all-MiniLM-L6-v2"
PAGE_SIZE = 500
# A node that overstates the decimals multiplies every limit, so alone it is believed up to USDC's.
MAX_UNCHECKED_DECIMALS = 6


class AsyncClient:
    """Orders compute jobs with one wallet. Concurrent calls share requests and transactions.

    Amounts that you give are whole tokens, as strings. Amounts that you get are atomic integers.
    """

    def __init__(self, deployment: DeploymentSource = None, **options: Unpack[ClientOptions]):
        self._settings = settings = settings_of(deployment, options)
        self.address = settings.wallet.address
        self._result_key = bytes(result_key_of(settings.wallet).public_key)
        self._link = link = NodeClient(settings.node_url, settings.wallet)
        self._witness = witness = (
            Witness(settings.deployment, settings.patience) if settings.deployment else None
        )
        self._market = Market(link, witness, settings.patience)
        self._endings = JobWaiter(link, witness, settings.patience)
        self._containers = Containers(link, settings.patience)
        self._funds = Funds(link, settings.patience)
        self._direct = None
        if settings.deployment and witness:
            self._direct = Direct(settings.deployment, settings.wallet, witness, settings.patience)
        self._budget: Budget | None = None
        self._connecting = Coalescer(self._check_node, lanes=1, max_items=2**32)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Jobs that were submitted go on."""
        parts = (self._connecting, self._market, self._endings, self._link)
        for part in (*parts, self._direct, self._witness):
            if part is not None:
                await part.close()

    async def connect(self) -> ChainInfo:
        """The chain, the contracts and the token's decimals. Every other method connects too."""
        await self._connected()
        return self._link.info

    async def decimals(self) -> int:
        """The token's decimals. With a deployment, this needs no node."""
        if self._budget is None and self._direct is not None:
            return await self._direct.connect()
        return (await self.connect()).decimals

    @property
    def spent(self) -> int:
        """What counts against `max_total_cost`: ended jobs at cost, the others at their escrow."""
        return self._budget.spent if self._budget else 0

    # Ordering

    async def prepare(
        self, model: str, model_input: ModelInput, **options: Unpack[JobOptions]
    ) -> Draft:
        """Find a provider and seal the task. This gives the job's id and escrow, unsigned."""
        return await self._draft_for(self.address, model, model_input, options)

    async def _draft_for(
        self, owner: str, model: str, model_input: ModelInput, options: JobOptions
    ) -> Draft:
        """Whoever owns the job, its result is sealed to this wallet."""
        refuse_unknown(options, JobOptions)
        request = inputs.request_of(model_input)
        task = Task(owner, self._result_key, request, options.get("custom_id"))
        envelope, units_in = inputs.envelope_of(task), units_in_of(request)
        units_out = options.get("units_out", inputs.default_units_out(request))
        sla = whole_number(options.get("sla", self._settings.sla), "sla", 1)
        lifetime = options.get("expires_in", orders.default_lifetime(sla))
        whole_number(lifetime, "expires_in", 1, orders.MAX_LIFETIME)
        demand = Demand(model, sla, whole_number(options.get("provider", 0), "provider", 0))

        await self._connected()
        units = (units_in, whole_number(units_out, "units_out", 0))
        rates = inputs.open_rates(options, self._link.info.decimals)
        if rates is None:
            offer = await self._market.offer(demand, *units)
        else:
            offer = await self._market.open_offer(demand, units, *rates)
        container = seal_container(envelope, owner, offer.candidate.box_key)
        order = Order(
            c=commitment_of(container),
            model_id=offer.model_id,
            sla_secs=sla,
            rate_in=offer.candidate.rate_in,
            rate_out=offer.candidate.rate_out,
            units_in=units_in,
            units_out=units_out,
            designated=offer.candidate.provider_id,
            expires_at=self._link.now() + lifetime,
        )
        prepaid = options.get("prepaid", self._settings.prepaid)
        return Draft(job_id_of(owner, order.c), order, offer.fees, prepaid, container)

    async def post(self, draft: Draft, *, fees_may_rise: bool = True) -> Submitted:
        """Sign the draft and put it on chain. OrderPoster it again never makes a second job."""
        budget = await self._connected()
        self._containers.keep(draft.job_id, draft.container)
        patience = self._settings.patience
        return await OrderPoster(draft, self._link, budget, patience, fees_may_rise).post()

    async def submit(
        self, model: str, model_input: ModelInput, **options: Unpack[JobOptions]
    ) -> Submitted:
        """Order a job, and return once it is on chain."""
        return await self.post(await self.prepare(model, model_input, **options))

    async def run(
        self,
        model: str,
        model_input: ModelInput,
        *,
        timeout: float | None = None,
        **options: Unpack[JobOptions],
    ) -> Result:
        """`submit`, then `result`."""
        submitted = await self.submit(model, model_input, **options)
        return await self.result(submitted.job_id, timeout=timeout)

    async def embed(
        self,
        texts: str | Sequence[str],
        model: str = DEFAULT_EMBEDDER,
        *,
        timeout: float | None = None,
        **options: Unpack[JobOptions],
    ) -> Embeddings:
        """A vector for each text, as one job."""
        batch = [texts] if isinstance(texts, str) else list(texts)
        options.setdefault("units_out", 0)
        result = _shaped(await self.run(model, batch, timeout=timeout, **options), Embeddings)
        if len(result.vectors) != len(batch):
            counts = f"{len(result.vectors)} vectors for {len(batch)} texts"
            raise ResultRejected(result.job_id, f"Job {result.job_id} gave {counts}.")
        return result

    async def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        model: str,
        *,
        parameters: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        **options: Unpack[JobOptions],
    ) -> Chat:
        """One chat completion. `parameters` are OpenAI's, such as `max_tokens`."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}] if messages else []
        request = {**(parameters or {}), "messages": list(messages)}
        return _shaped(await self.run(model, request, timeout=timeout, **options), Chat)

    # Batch files

    async def plan_batch(
        self,
        file: batches.FileName,
        output: batches.FileName | None = None,
        *,
        retry_failed: bool = False,
        premium: int = 0,
    ) -> BatchPlan:
        """A batch file's bad lines and highest cost. With `output`, of what is left to do."""
        return await batches.plan(await self._buyer(), file, output, retry_failed, premium)

    async def run_batch(
        self,
        file: batches.FileName,
        output: batches.FileName,
        *,
        retry_failed: bool = False,
        premium: int = 0,
        on_plan: Callable[[BatchPlan], None] = lambda plan: None,
        on_progress: Callable[[BatchSummary], None] = lambda summary: None,
    ) -> BatchSummary:
        """Run OpenAI's batch JSONL, or resume it. Cancelling the call cancels its open jobs."""
        buyer = await self._buyer()
        return await batches.run(buyer, file, output, retry_failed, premium, on_plan, on_progress)

    async def cancel_batch(self, output: batches.FileName) -> BatchCancellation:
        """Cancel the open jobs of a run that was killed."""
        return await batches.cancel(await self._buyer(), output)

    async def _buyer(self) -> Buyer:
        budget = await self._connected()
        return Buyer(self, self._settings, self._link, self._market, budget, self._containers)

    # One job

    async def wait(self, job_id: str, *, timeout: float | None = None) -> Job:
        """The job, once it has ended in any way. One that is overdue is reclaimed."""
        job_id = parse_job_id(job_id)
        with concerning(job_id):
            budget = await self._connected()
            try:
                async with asyncio.timeout(timeout), self._containers.available(job_id):
                    job = await self._endings.wait(job_id, was_sent=budget.holds(job_id))
            except TimeoutError:
                message = f"Job {job_id} has not ended in {timeout:g} s. Wait again, or cancel it."
                raise WaitTimeout(job_id, message) from None
        return self._seen(job)

    async def result(self, job_id: str, *, timeout: float | None = None) -> Result:
        """Wait for the job, and open its result. The wallet's key alone does so at any time."""
        job = await self.wait(job_id, timeout=timeout)
        with concerning(job.job_id):
            return await self._endings.result(job)

    async def job(self, job_id: str) -> Job:
        """The job as it is now."""
        with concerning(job_id := parse_job_id(job_id)):
            await self._connected()
            return self._seen(await self._endings.read(job_id))

    async def cancel(self, job_id: str, *, direct: bool = False) -> Job:
        """Cancel an open job. One that has already ended is returned as it is.

        With `direct`, the wallet sends the transaction and pays its gas, and no node is needed.
        """
        job_id, chain = parse_job_id(job_id), self._chain() if direct else None
        with suggesting_direct(), concerning(job_id):
            await (chain.connect() if chain else self._connected())
            return self._seen(await (chain or self._endings).cancel(job_id))

    async def reclaim(self, job_id: str, *, direct: bool = False) -> Job:
        """Take back the escrow of a job that is past its deadline. `direct` is as for `cancel`."""
        job_id, chain = parse_job_id(job_id), self._chain() if direct else None
        with suggesting_direct(), concerning(job_id):
            await (chain.connect() if chain else self._connected())
            return self._seen(await (chain or self._endings).reclaim(job_id))

    async def receipt(self, job_id: str) -> Receipt:
        """The job's transactions, their gas, and who was paid what, on the node's word."""
        with concerning(job_id := parse_job_id(job_id)):
            await self._connected()
            try:
                return await self._link.get(f"/v1/jobs/{job_id}/receipt", Receipt)
            except NotFound:
                raise unknown_job(job_id) from None

    def reason_for(self, job: Job) -> str | None:
        """The provider's own sentence on why it handed `job` back, if it gave one."""
        return self._endings.reason_for(job)

    # The wallet and the market

    async def list(
        self, *, state: State | None = None, limit: int | None = 100, offset: int = 0
    ) -> builtins.list[Job]:
        """This wallet's jobs, newest first. A `limit` of None reads them all."""
        wanted = 2**32 - 1 if limit is None else whole_number(limit, "limit", 1)
        offset = whole_number(offset, "offset", 0)
        query = {"owner": self.address, "order": "newest"}
        if state is not None:
            query["state"] = State(state).name.title()
        await self._connected()
        # By id, because a job that is posted meanwhile pushes others onto the next page.
        jobs: dict[str, Job] = {}
        while len(jobs) < wanted:
            place = {"limit": min(PAGE_SIZE, wanted - len(jobs)), "offset": offset}
            page = (await self._link.get("/evm/jobs", Jobs, params=query | place)).jobs
            if not page:
                break
            jobs |= {job.job_id: job for job in page}
            offset += len(page)
        return list(jobs.values())

    async def models(self) -> builtins.list[Model]:
        """Every registered model, disabled ones included."""
        await self._connected()
        return await self._market.models()

    async def balances(self, *, direct: bool = False) -> Balances:
        """With `direct` they are read from the chain, and what open orders need is left at zero."""
        if direct:
            await self._chain().connect()
            return await self._chain().balances()
        await self._connected()
        return await self._funds.balances()

    async def deposit(self, amount: Tokens) -> Balances:
        """Move tokens from the wallet to the prepaid balance."""
        decimals = (await self.connect()).decimals
        return await self._funds.deposit(inputs.atomic(amount, decimals, "the amount"))

    async def withdraw(
        self, amount: Tokens | None = None, *, to: str | None = None, direct: bool = False
    ) -> Balances:
        """Move tokens out of the prepaid balance: by default, all that no unclaimed order needs.

        `direct` is as for `cancel`, and its default is the whole balance.
        """
        recipient = self.address if to is None else parse_address(to)
        with suggesting_direct():
            decimals = await self._chain().connect() if direct else (await self.connect()).decimals
            contracts = (self._settings.deployment or self._link.info).contracts
            if recipient in dict(contracts).values():
                raise InvalidInput("Tokens that are sent to that contract are lost. Name a wallet.")
            atomic = None if amount is None else inputs.atomic(amount, decimals, "the amount")
            return await (self._chain() if direct else self._funds).withdraw(atomic, recipient)

    def _chain(self) -> Direct:
        if self._direct is None:
            raise InvalidInput("direct=True needs a deployment, which says where the chain is.")
        return self._direct

    async def _connected(self) -> Budget:
        return self._budget or await self._connecting(None)

    async def _check_node(self, callers: builtins.list[None]) -> builtins.list[Budget]:
        if self._budget is None:
            info = await self._link.connect()
            if self._witness is not None:
                await self._witness.check_node(info)
            elif info.decimals > MAX_UNCHECKED_DECIMALS:
                raise BadAnswer(
                    f"The node says that its token has {info.decimals} decimals. Give a "
                    "deployment file, so that this can be checked against the chain."
                )
            self._budget = self._settings.budget_on(info)
        return [self._budget] * len(callers)

    def _seen(self, job: Job) -> Job:
        if job.state.ended and self._budget is not None:
            self._budget.close(job)
            self._containers.forget(job.job_id)
        return job


def _shaped(result: Result, shape: type[R]) -> R:
    if not isinstance(result, shape):
        raise ResultRejected(
            result.job_id,
            f"Job {result.job_id} did not give a result of the kind {shape.__name__}. Check the "
            "model. `result()` still returns the answer as it is.",
        )
    return result
