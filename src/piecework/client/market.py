"""Reads the market from the node: a model's id, its providers, and an offer for each job."""

import asyncio
import difflib
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from piecework.client.errors import NoProvider, UnknownModel
from piecework.client.orders import checked_fees
from piecework.client.retries import retry_deadline
from piecework.client.routing.listings import read_listing
from piecework.client.routing.offers import ModelListing, ModelOffer, Need
from piecework.client.routing.router import Router
from piecework.client.verification import NodeVerifier
from piecework.nodeapi import BadAnswer, NodeClient
from piecework.nodeapi.confirming import confirmed_models, confirmed_slas
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.protocol.jobs import MAX_BATCH_LINES, MAX_CAP
from piecework.protocol.money import Fees
from piecework.protocol.wire.discovery import Model, Models
from piecework.protocol.wire.escrow import EscrowKey
from piecework.protocol.wire.orders import Candidate, Candidates, Probe
from piecework.runtime.coalesce import Coalescer
from piecework.runtime.tasks import all_of

# How long a provider's key, listing and price, once seen on chain, are taken as still so.
CHECK_LASTS_SECS = 30
# A provider that has just changed one of them may reach the node and the endpoint apart.
DISAGREEMENT_SECS = 2
MODELS_NAMED = 20
# The jobs of one probe are sealed and signed without a pause. With a limit, the node and the chain
# work on the first of a burst meanwhile.
JOBS_IN_A_PROBE = 2 * MAX_BATCH_LINES
# How long a model's listing is used, and how long if it lacks a provider or rules a request out.
LISTING_SECS, DOUBTED_LISTING_SECS = 30, 1


@dataclass(frozen=True)
class Demand:
    """What a job asks of a provider. Jobs with the same demand share a probe."""

    model: str
    sla: int
    provider: int


class ProviderOffer(NamedTuple):
    model_id: int
    candidate: Candidate
    fees: Fees

    @property
    def provider_id(self) -> int:
        return self.candidate.provider_id

    @property
    def rate_in(self) -> int:
        return self.candidate.rate_in

    @property
    def rate_out(self) -> int:
        return self.candidate.rate_out

    @property
    def rates(self) -> tuple[int, int]:
        return self.candidate.rate_in, self.candidate.rate_out


Units = tuple[int, int]


class OfferFinder:
    def __init__(
        self, node: NodeClient, verifier: NodeVerifier | None, router: Router, patience: float
    ) -> None:
        self.router = router
        self._node = node
        self._verifier = verifier
        self._disagreement_secs = min(patience, DISAGREEMENT_SECS)
        self._model_ids: dict[str, int] = {}
        self._probes: dict[Demand, Coalescer[Units, list[ProviderOffer]]] = {}
        self._checked_until: dict[tuple[int, int, Candidate], float] = {}
        self._listed_at: dict[str, float] = {}
        self._listing = asyncio.Lock()
        self._checks = Coalescer(self._find_mismatches)

    @property
    def block_secs(self) -> float:
        return (self._node.info.block_time_ms or 0) / 1000

    async def close(self) -> None:
        await asyncio.gather(self._checks.close(), *(p.close() for p in self._probes.values()))

    async def models(self) -> list[Model]:
        return (await self._node.get("/v1/models", Models)).data

    async def confirmed_models(self) -> list[Model]:
        """Return the models. With a deployment, check on chain that none is missing."""
        if self._verifier is None:
            return await self.models()
        return await confirmed_models(self._node, self._verifier.contracts)

    async def listing(self, model: str, max_age: float = LISTING_SECS) -> ModelListing:
        """Return the model's providers with their asks and cards, and give them to the router."""
        oldest = time.monotonic() - max_age
        if model not in self._listed_at or self._listed_at[model] <= oldest:
            async with self._listing:
                if model not in self._listed_at or self._listed_at[model] <= oldest:
                    model_id = await self.model_id(model)
                    self.router.listings[model] = await read_listing(self._node, model, model_id)
                    self._listed_at[model] = time.monotonic()
        return self.router.listings[model]

    async def model_offers(self, model: str) -> list[ModelOffer]:
        listing = await self.listing(model, DOUBTED_LISTING_SECS)
        live, blocked = await self.live_providers(listing), self.router.blocked
        return [
            ModelOffer(
                *(key, ask.rate_in, ask.rate_out, ask.sla, listing.cards.get(key)),
                live=key in live,
                free_slots=self.router.history(model, key).free_slots if key in live else None,
                over_channel=bool((offer := listing.providers[key].channels) and offer.reachable),
                blocked=key in blocked,
            )
            for key, ask in sorted(listing.shortest_asks.items())
        ]

    async def live_providers(self, listing: ModelListing) -> set[int]:
        """Return the providers that poll the node, and give the router their free slots."""
        slas = {a.sla for a in listing.shortest_asks.values()} & set(self._node.info.allowed_slas)
        surveys = await all_of(self.survey(Demand(listing.model, sla, 0), (1, 1)) for sla in slas)
        return {offer.provider_id for offers in surveys for offer in offers}

    async def offer(self, need: Need, sla: int) -> ProviderOffer:
        """Return the router's choice, checked on chain. Count its order before the next await."""
        deadline = retry_deadline(self._disagreement_secs)
        offers = await self.eligible(need, sla)
        while not self._is_checked(best := self.router.choose(need, offers), sla):
            if (fault := await self._checks((best, sla))) is None:
                continue  # Other jobs may have taken its slots meanwhile.
            if not await deadline.sleep():
                raise BadAnswer(f"{fault} Nothing was sealed. Try again, or use another node.")
            offers = await self.eligible(need, sla)
        return best

    async def eligible(self, need: Need, sla: int) -> list[ProviderOffer]:
        """Return the live providers that may take a job, unverified, or raise why there is none."""
        demand = Demand(need.model, sla, need.preferences.pinned)
        if demand not in self._probes:
            probe = partial(self._probe, demand)
            self._probes[demand] = Coalescer(probe, max_items=JOBS_IN_A_PROBE)
        try:
            offers = await self._probes[demand]((need.units_in, need.units_out))
        except (InvalidInput, NoProvider):
            # A long-lived client may be asked for any number of names that do not exist.
            self._probes.pop(demand, None)
            raise
        if {o.provider_id for o in offers} <= self.router.listing(need.model).providers.keys():
            with suppress(InvalidInput, NoProvider):
                return self.router.screen(need, offers)
        await self.listing(need.model, DOUBTED_LISTING_SECS)
        return self.router.screen(need, offers)

    async def rivals(self, need: Need, sla: int, provider_id: int) -> list[ProviderOffer]:
        """Return the providers that a job could fail over to, and this one if it is live."""
        with suppress(PieceworkError):
            listed = (await self.listing(need.model)).providers.keys()
            if need.preferences.may_fail_over and listed - {provider_id}:
                return [
                    each
                    for each in await self.eligible(need, sla)
                    if each.provider_id == provider_id
                    or not self.router.has_just_failed(need.model, each.provider_id)
                ]
        return []

    async def open_offer(
        self, need: Need, sla: int, rate_in: int | None, rate_out: int | None
    ) -> ProviderOffer:
        """Return an offer open to any provider, with the node's key in place of a provider's."""
        if rate_in is None or rate_out is None:
            best = await self.offer(need, sla)
            model_id, fees = best.model_id, best.fees
            rate_in = best.candidate.rate_in if rate_in is None else rate_in
            rate_out = best.candidate.rate_out if rate_out is None else rate_out
        else:
            model_id, chain = await self.model_id(need.model), await self._node.refresh()
            fees = checked_fees(chain.fee_bps, chain.gas_fee)
            await self._allowed(sla)
        if max(rate_in, rate_out) > MAX_CAP:
            raise InvalidInput("That rate is more than an order can hold.")
        key = (await self._node.get("/key", EscrowKey)).escrow_public_key
        anyone = Candidate(provider_id=0, box_key=key, rate_in=rate_in, rate_out=rate_out)
        return ProviderOffer(model_id, anyone, fees)

    async def survey(
        self, demand: Demand, units: Units, max_rates: tuple[int, int] | None = None
    ) -> list[ProviderOffer]:
        """Return live providers, busy ones too. They are unverified: seal nothing to them."""
        max_rate_in, max_rate_out = max_rates or (None, None)
        probe = Probe(
            model_id=await self.model_id(demand.model),
            sla_secs=await self._allowed(demand.sla),
            units_in=units[0],
            units_out=units[1],
            designated=demand.provider,
            max_rate_in=max_rate_in,
            max_rate_out=max_rate_out,
            include_busy=True,
            list_all=True,
        )
        response = await self._node.call("POST", "/v1/jobs", Candidates, body=probe, expect=402)
        fees = checked_fees(response.fee_bps, response.gas_fee)
        for candidate, free in zip(response.candidates, response.free_slots or (), strict=False):
            if 0 < candidate.provider_id < 2**32:
                self.router.history(demand.model, candidate.provider_id).note_free_slots(free)
        return [ProviderOffer(probe.model_id, candidate, fees) for candidate in response.candidates]

    async def _probe(self, demand: Demand, jobs: list[Units]) -> list[list[ProviderOffer]]:
        """Return the live providers for each job, from one request."""
        mean_in, mean_out = (sum(units) // len(jobs) for units in zip(*jobs, strict=True))
        if not (offers := await self.survey(demand, (mean_in, mean_out))):
            raise await self._no_provider(demand)
        for offer in offers:
            if not 0 < offer.provider_id < 2**32 or demand.provider not in (0, offer.provider_id):
                raise BadAnswer(
                    f"The node offered provider {offer.provider_id}, which was not asked for. "
                    "Nothing was sealed. Try again, or use another node."
                )
        await self.listing(demand.model)
        return [offers] * len(jobs)

    def _is_checked(self, offer: ProviderOffer, sla: int) -> bool:
        until = self._checked_until.get((offer.model_id, sla, offer.candidate), 0)
        return self._verifier is None or time.monotonic() < until

    async def _find_mismatches(self, checks: list[tuple[ProviderOffer, int]]) -> list[str | None]:
        faults = {check: await self._find_mismatch(*check) for check in set(checks)}
        return [faults[check] for check in checks]

    async def _find_mismatch(self, offer: ProviderOffer, sla: int) -> str | None:
        if self._verifier is None or self._is_checked(offer, sla):
            return None
        if fault := await self._verifier.find_mismatch(offer.candidate, offer.model_id, sla):
            who = f"provider {offer.provider_id}"
            return f"The node and the chain disagree on the {fault} of {who}."
        now = time.monotonic()
        self._checked_until = {k: end for k, end in self._checked_until.items() if end > now}
        self._checked_until[offer.model_id, sla, offer.candidate] = now + CHECK_LASTS_SECS
        return None

    async def model_id(self, name: str) -> int:
        if name not in self._model_ids:
            try:
                model_id = find_model(name, await self.models())
            except UnknownModel:
                model_id = find_model(name, await self.confirmed_models())
            if self._verifier is not None:
                await self._verifier.check_model(name, model_id)
            self._model_ids[name] = model_id
        return self._model_ids[name]

    async def _allowed(self, sla: int) -> int:
        if sla not in self._node.info.allowed_slas:
            if self._verifier is None:
                allowed = (await self._node.refresh()).allowed_slas
            else:
                allowed = await confirmed_slas(self._node, self._verifier.contracts, [sla])
            if sla not in allowed:
                choices = ", ".join(map(str, allowed))
                raise InvalidInput(f"An SLA of {sla} s is not allowed. Choose from: {choices}.")
        return sla

    async def _no_provider(self, demand: Demand) -> NoProvider:
        # The model may have been disabled since we learned its id.
        self._model_ids.pop(demand.model, None)
        await self.model_id(demand.model)
        who, advice = (
            "No provider is",
            (
                "Start one with `piecework worker`, which needs --backend for a chat model, or try "
                "later or with another SLA."
            ),
        )
        if demand.provider:
            who = f"Provider {demand.provider} is not"
            advice = "`piecework compute models` shows who is live."
        return NoProvider(
            f"{who} serving {demand.model!r} at an SLA of {demand.sla} s just now, and nothing was "
            f"ordered. {advice}"
        )


def find_model(name: str, models: list[Model]) -> int:
    enabled = {model.id: model.vorq.model_id for model in reversed(models) if model.vorq.enabled}
    if name in enabled:
        if not 0 < enabled[name] < 2**32:
            raise BadAnswer(f"The node gives {name!r} an id that no model can have.")
        return enabled[name]
    cause = "is disabled" if any(model.id == name for model in models) else "is unknown"
    if not enabled:
        raise UnknownModel(f"The model {name!r} {cause}, and curation has enabled no other.")
    nearest = difflib.get_close_matches(name, enabled, n=MODELS_NAMED, cutoff=0)
    raise UnknownModel(f"The model {name!r} {cause}. Choose from: {', '.join(map(repr, nearest))}.")
