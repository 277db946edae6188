"""The catalog: providers, models, prices and the registry's settings.

It is small, so it lives in memory, as a fold over the events that changed it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from piecework.protocol.ids import ZERO_ADDRESS
from piecework.protocol.jobs import Ask, effective_cap
from piecework.protocol.money import Fees


@dataclass(frozen=True)
class ProviderEntry:
    id: int
    operator: str
    listed: bool = False
    reputation: int = 0
    ceiling: int = 0
    requested: int = 0
    box_key: bytes | None = None
    evidence: bytes = b""
    allow_all_models: bool = True
    allowed_models: frozenset[int] = frozenset()
    asks: Mapping[tuple[int, int], Ask] = field(default_factory=dict)
    """By (model, SLA)."""
    asks_signed_at: int = 0

    @property
    def capacity(self) -> int:
        return effective_cap(self.reputation, self.requested, self.ceiling)

    def may_serve(self, model_id: int) -> bool:
        return self.allow_all_models or model_id in self.allowed_models


@dataclass(frozen=True)
class ModelEntry:
    id: int
    name: str
    enabled: bool = True


@dataclass
class Catalog:
    providers: dict[int, ProviderEntry] = field(default_factory=dict)
    models: dict[int, ModelEntry] = field(default_factory=dict)
    allowlist: dict[bytes, tuple[int, bytes]] = field(default_factory=dict)
    allowed_slas: frozenset[int] = frozenset()
    fees: Fees = field(default_factory=lambda: Fees(0, 0))
    treasury: str = ZERO_ADDRESS

    @classmethod
    def from_history(cls, events: Iterable[tuple[str, Mapping[str, Any]]]) -> "Catalog":
        catalog = cls()
        for name, args in events:
            catalog.apply(name, args)
        return catalog

    def copy(self) -> "Catalog":
        return replace(
            self,
            providers=dict(self.providers),
            models=dict(self.models),
            allowlist=dict(self.allowlist),
        )

    def provider_of(self, operator: str | None) -> ProviderEntry | None:
        return next((p for p in self.providers.values() if p.operator == operator), None)

    def model_named(self, name: str) -> ModelEntry | None:
        return next((model for model in self.models.values() if model.name == name), None)

    def apply(self, name: str, args: Mapping[str, Any]) -> bool:
        """Fold one event in. Return False if it changed nothing, and so need not be stored."""
        match name:
            case "ProviderRegistered":
                self.providers[args["providerId"]] = ProviderEntry(
                    args["providerId"], args["operator"]
                )
            case "ModelRegistered":
                self.models[args["modelId"]] = ModelEntry(args["modelId"], args["name"])
            case "ModelEnabledChanged":
                model = self.models[args["modelId"]]
                self.models[model.id] = replace(model, enabled=args["enabled"])
            case "AllowlistEntrySet":
                self.allowlist[args["key"]] = (args["status"], args["entry"])
            case "FeesChanged":
                self.fees = Fees(args["feeBps"], args["gasFee"])
            case "SlaAllowedChanged" if args["allowed"]:
                self.allowed_slas |= {args["secs"]}
            case "SlaAllowedChanged":
                self.allowed_slas -= {args["secs"]}
            case "TreasuryChanged":
                self.treasury = args["treasury"]
            case _ if "providerId" in args:
                before = self.providers[args["providerId"]]
                self.providers[before.id] = _changed(before, name, args)
                return self.providers[before.id] != before
            case _:
                return False
        return True


def _changed(provider: ProviderEntry, event: str, args: Mapping[str, Any]) -> ProviderEntry:
    match event:
        case "OperatorChanged":
            return replace(provider, operator=args["operator"])
        case "ListedChanged":
            return replace(provider, listed=args["listed"])
        case "CapacityChanged":
            return replace(provider, ceiling=args["ceiling"], requested=args["requested"])
        case "ReputationChanged":
            return replace(provider, reputation=args["milli"])
        case "IdentityUpdated":
            box_key = args["boxKey"] if any(args["boxKey"]) else None
            return replace(provider, box_key=box_key, evidence=args["evidence"])
        case "AllowedModelsChanged":
            allowed = frozenset(args["modelIds"])
            return replace(provider, allow_all_models=args["allowAll"], allowed_models=allowed)
        case "AsksPublished":
            published = [Ask(*quote) for quote in args["quotes"]]
            asks = {**provider.asks, **{(ask.model_id, ask.sla): ask for ask in published}}
            standing = {pair: ask for pair, ask in asks.items() if ask.rate_in or ask.rate_out}
            return replace(provider, asks=standing, asks_signed_at=args["signedAt"])
    return provider
