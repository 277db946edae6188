"""Finds a model's id, and a provider for each job."""

import asyncio
import difflib
import time
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from piecework.client.errors import NoProvider, UnknownModel
from piecework.client.orders import checked_fees
from piecework.client.retries import retry_deadline
from piecework.client.verification import NodeVerifier
from piecework.nodeapi import BadAnswer, NodeClient
from piecework.nodeapi.confirming import confirmed_models, confirmed_slas
from piecework.protocol.errors import InvalidInput
from piecework.protocol.jobs import MAX_CAP
from piecework.protocol.money import Fees
from piecework.protocol.wire.discovery import Model, Models
from piecework.protocol.wire.escrow import EscrowKey
from piecework.protocol.wire.orders import Candidate, Candidates, Probe
from piecework.runtime.coalesce import Coalescer

# How long a provider's key, listing and price, once seen on chain, are taken as still so.
CHECK_LASTS_SECS = 30
# A provider that has just changed one of them may reach the node and the endpoint apart.
DISAGREEMENT_SECS = 2
MODELS_NAMED = 20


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
    def rates(self) -> tuple[int, int]:
        return self.candidate.rate_in, self.candidate.rate_out


Units = tuple[int, int]


class OfferFinder:
    def __init__(self, node: NodeClient, verifier: NodeVerifier | None, patience: float) -> None:
        self._node = node
        self._verifier = verifier
        self._disagreement_secs = min(patience, DISAGREEMENT_SECS)
        self._model_ids: dict[str, int] = {}
        self._probes: dict[Demand, Coalescer[Units, ProviderOffer]] = {}
        self._checked_until: dict[tuple[Demand, Candidate], float] = {}

    async def close(self) -> None:
        await asyncio.gather(*(probes.close() for probes in self._probes.values()))

    async def models(self) -> list[Model]:
        return (await self._node.get("/v1/models", Models)).data

    async def confirmed_models(self) -> list[Model]:
        """Return the models. With a deployment, check on chain that none is missing."""
        if self._verifier is None:
            return await self.models()
        return await confirmed_models(self._node, self._verifier.contracts)

    async def offer(self, demand: Demand, units_in: int, units_out: int) -> ProviderOffer:
        if demand not in self._probes:
            self._probes[demand] = Coalescer(partial(self._offers, demand))
        try:
            return await self._probes[demand]((units_in, units_out))
        except (InvalidInput, NoProvider):
            # A long-lived client may be asked for any number of names that do not exist.
            self._probes.pop(demand, None)
            raise

    async def open_offer(
        self, demand: Demand, units: Units, rate_in: int | None, rate_out: int | None
    ) -> ProviderOffer:
        """Return an offer open to any provider, with the node's key in place of a provider's."""
        if rate_in is None or rate_out is None:
            best = await self.offer(demand, *units)
            model_id, fees = best.model_id, best.fees
            rate_in = best.candidate.rate_in if rate_in is None else rate_in
            rate_out = best.candidate.rate_out if rate_out is None else rate_out
        else:
            model_id, chain = await self.model_id(demand.model), await self._node.refresh()
            fees = checked_fees(chain.fee_bps, chain.gas_fee)
            await self._allowed(demand.sla)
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
        )
        response = await self._node.call("POST", "/v1/jobs", Candidates, body=probe, expect=402)
        fees = checked_fees(response.fee_bps, response.gas_fee)
        return [ProviderOffer(probe.model_id, candidate, fees) for candidate in response.candidates]

    async def _offers(self, demand: Demand, jobs: list[Units]) -> list[ProviderOffer]:
        """Return an offer for each job, from one probe. The cheapest providers take turns."""
        mean_in, mean_out = (sum(units) // len(jobs) for units in zip(*jobs, strict=True))
        deadline = retry_deadline(self._disagreement_secs)
        while True:
            if not (offers := await self.survey(demand, (mean_in, mean_out))):
                raise await self._no_provider(demand)
            best = [offer for offer in offers if offer.rates == offers[0].rates]
            if (fault := await self._find_mismatch(best, demand)) is None:
                return [best[n % len(best)] for n in range(len(jobs))]
            if not await deadline.sleep():
                raise BadAnswer(f"{fault} Nothing was sealed. Try again, or use another node.")

    async def _find_mismatch(self, offers: list[ProviderOffer], demand: Demand) -> str | None:
        for model_id, candidate, _ in offers:
            provider_id = candidate.provider_id
            if not 0 < provider_id < 2**32 or demand.provider not in (0, provider_id):
                return f"The node offered provider {provider_id}, which was not asked for."
            now = time.monotonic()
            if self._verifier is None or now < self._checked_until.get((demand, candidate), 0):
                continue
            if fault := await self._verifier.find_mismatch(candidate, model_id, demand.sla):
                return f"The node and the chain disagree on the {fault} of provider {provider_id}."
            self._checked_until = {k: end for k, end in self._checked_until.items() if end > now}
            self._checked_until[demand, candidate] = now + CHECK_LASTS_SECS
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
        who = f"Provider {demand.provider} is not" if demand.provider else "No provider is"
        return NoProvider(
            f"{who} serving {demand.model!r} at an SLA of {demand.sla} s just now, and nothing was "
            "ordered. Start one with `piecework worker`, which needs --backend for a chat model, "
            "or try later or with another SLA."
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
