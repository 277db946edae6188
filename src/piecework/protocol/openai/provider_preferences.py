"""OpenRouter's `provider` field: which providers may take a request, and in what order."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, Self

from piecework.protocol.openai.errors import BadRequest
from piecework.protocol.text import safe

MAX_PROVIDERS = 256
MAX_PRICE = 10**30

Sort = Literal["price", "throughput", "latency"]

_FIELDS = ("order", "only", "ignore", "max_price", "sort", "allow_fallbacks")
# OpenRouter's other fields, each with the values that ask for nothing that cannot be promised.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "require_parameters": (False, True),
    "data_collection": ("allow",),
    "zdr": (False,),
    "enforce_distillable_text": (False,),
    "quantizations": ([],),
}


@dataclass(frozen=True)
class ProviderPreferences:
    """A request's choice of providers. Build one with `parse`, which checks it."""

    order: tuple[int, ...] = ()
    """The providers to try first."""
    only: tuple[int, ...] = ()
    ignore: tuple[int, ...] = ()
    max_prompt_price: Decimal | None = None
    """In whole tokens for a million input units."""
    max_completion_price: Decimal | None = None
    sort: Sort | None = None
    allow_fallbacks: bool = True
    """False keeps to `order`, or without one to the first choice."""

    @classmethod
    def parse(cls, given: "ProviderChoice") -> Self:
        """Read OpenRouter's object, or the id of the one provider to use. 0 and None mean any."""
        if isinstance(given, cls):
            return given
        if given is None or (type(given) is int and given == 0):
            return cls()
        if not isinstance(given, Mapping):
            if type(given) is not int or not 0 < given < 2**32:
                problem = f"must be a whole number from 0 to {2**32 - 1}, or an object."
                raise BadRequest("provider", problem)
            return cls(only=(given,))
        fields = {name: value for name, value in given.items() if value is not None}
        for name in fields.keys() - set(_FIELDS):
            if fields[name] not in _NEUTRAL.get(name, ()):
                problem = f"cannot be honoured. The fields are {', '.join(_FIELDS)}."
                raise BadRequest(f"provider.{safe(str(name))[:64]}", problem, "unsupported_value")
        if not isinstance(allow_fallbacks := fields.get("allow_fallbacks", True), bool):
            raise BadRequest("provider.allow_fallbacks", "must be true or false.")
        order, only, ignore = (_ids(fields.get(name, ()), name) for name in _FIELDS[:3])
        prompt, completion = _prices(fields.get("max_price", {}))
        return cls(
            order, only, ignore, prompt, completion, _sort(fields.get("sort")), allow_fallbacks
        )

    @property
    def pinned(self) -> int:
        """The one provider that may be used, or 0 if there are several."""
        return self.only[0] if len(self.only) == 1 else 0

    @property
    def has_max_price(self) -> bool:
        return self.max_prompt_price is not None or self.max_completion_price is not None

    @property
    def may_fail_over(self) -> bool:
        return (self.allow_fallbacks or bool(self.order)) and not self.pinned

    def admits(self, provider_id: int) -> bool:
        return (
            provider_id not in self.ignore
            and (not self.only or provider_id in self.only)
            and (self.allow_fallbacks or not self.order or provider_id in self.order)
        )


ProviderChoice = int | Mapping[str, Any] | ProviderPreferences | None


def _ids(given: Any, name: str) -> tuple[int, ...]:
    """Return providers' ids, which OpenRouter's clients send as texts."""
    if isinstance(given, list | tuple) and len(given) <= MAX_PROVIDERS:
        texts = [str(each).strip() if type(each) in (int, str) else "" for each in given]
        if all(text.isdecimal() and len(text) <= 10 and 0 < int(text) < 2**32 for text in texts):
            return tuple(dict.fromkeys(map(int, texts)))
    problem = f'must be a list of at most {MAX_PROVIDERS} provider ids, such as [1, 2] or ["1"].'
    raise BadRequest(f"provider.{name}", problem)


def _prices(given: Any) -> tuple[Decimal | None, Decimal | None]:
    if not isinstance(given, Mapping) or any(
        value is not None for name, value in given.items() if name not in ("prompt", "completion")
    ):
        problem = "must be an object with `prompt` and `completion`. Nothing else has a price."
        raise BadRequest("provider.max_price", problem)
    return _price(given.get("prompt"), "prompt"), _price(given.get("completion"), "completion")


def _price(given: Any, name: str) -> Decimal | None:
    if given is None:
        return None
    try:
        if type(given) in (int, float, str, Decimal):
            value = Decimal(str(given))
            if 0 <= value <= MAX_PRICE:
                return value
    except (InvalidOperation, ValueError):
        pass
    problem = "must be a number of whole tokens for a million units, such as 0.5."
    raise BadRequest(f"provider.max_price.{name}", problem)


def _sort(given: Any) -> Sort | None:
    by: Sort | None = given.get("by") if isinstance(given, Mapping) else given
    if by not in (None, "price", "throughput", "latency"):
        raise BadRequest("provider.sort", "must be price, throughput or latency.")
    return by
