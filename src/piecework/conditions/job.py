"""A parsed and type-checked job file: the compiler's input."""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any
from zoneinfo import ZoneInfo

from piecework.conditions.definition import Pick
from piecework.conditions.language.signatures import EventSignature
from piecework.conditions.language.types import Expr
from piecework.conditions.schedule import Cron
from piecework.conditions.source.document import Place
from piecework.conditions.values import Type

NATIVE = "native"


@dataclass(frozen=True, slots=True)
class Amount:
    """An amount in whole tokens."""

    tokens: Fraction
    place: Place

    def atomic(self, decimals: int) -> int:
        units = self.tokens * 10**decimals
        if units.denominator != 1:
            raise self.place.error(
                f"The amount has more than the token's {decimals} decimal places."
            )
        if units >= 2**256:
            raise self.place.error("The amount does not fit in 256 bits. Write it in whole tokens.")
        return int(units)


@dataclass(frozen=True, slots=True)
class Reward:
    min: Amount
    max: Amount
    at_basefee: int


@dataclass(frozen=True, slots=True)
class Fund:
    token: str  # an address, or NATIVE
    amount: Amount


@dataclass(frozen=True, slots=True)
class Calldata:
    """Encoded arguments, with a word left empty at each offset that has an expression."""

    template: bytes = b""
    holes: tuple[tuple[int, Expr], ...] = ()

    def __add__(self, other: "Calldata") -> "Calldata":
        moved = tuple((len(self.template) + offset, expr) for offset, expr in other.holes)
        return Calldata(self.template + other.template, self.holes + moved)


@dataclass(frozen=True, slots=True)
class ReturnValue:
    """One value in what a function returns."""

    pick: Pick
    type: Type


@dataclass(frozen=True, slots=True)
class ReadSpec:
    target: Expr
    data: Calldata
    result: ReturnValue
    simulate: bool
    fresh: bool
    gas: int | None
    name: str
    place: Place


@dataclass(frozen=True, slots=True)
class StateSpec:
    name: str
    type: Type
    start: Expr
    on_success: Expr | None
    on_error: Expr | None
    place: Place


@dataclass(frozen=True, slots=True)
class OutsideValue:
    name: str
    type: Type
    url: str
    path: str
    signer: str
    max_age: int
    place: Place


@dataclass(frozen=True, slots=True)
class CallSpec:
    to: Expr
    value: Expr
    data: Calldata
    place: Place
    result: ReturnValue | None = None
    save: str | None = None
    expect: Expr | None = None
    signature: str = ""


@dataclass(frozen=True, slots=True, eq=False)
class Compute:
    """A compute job to seal at creation and post at the run."""

    model: str
    input: Any = field(repr=False)
    options: dict[str, Any]  # any of provider, sla, units_out, expires_in and custom_id
    place: Place


@dataclass(frozen=True, slots=True)
class ExecutionSpec:
    when: Expr | None
    calls: tuple[CallSpec | Compute, ...]
    place: Place


@dataclass(frozen=True, slots=True)
class ResolverSpec:
    """A Chainlink upkeep, or a Gelato resolver."""

    upkeep: bool
    checker: Expr
    check: Calldata
    target: Expr
    selector: bytes | None  # None if only the checker's return data can tell
    gas: int | None
    place: Place


@dataclass(frozen=True, slots=True)
class EventSpec:
    address: str
    declared: EventSignature
    signer: str  # the zero address if a log must be proved
    place: Place


@dataclass(frozen=True, slots=True)
class TimingSpec:
    every: int | None
    cron: Cron | None
    zone: ZoneInfo
    start: int | None  # Unix time
    delay: int | None  # `start`, when it is written as a duration
    window: int | None


@dataclass(frozen=True, slots=True)
class Job:
    name: str
    description: str
    labels: tuple[str, ...]
    chain: int | None
    undeployed: tuple[str, ...]
    errors: tuple[str, ...]
    duration: int
    reward: Reward
    runs: int | None  # None is unlimited
    budget: Amount | None
    timing: TimingSpec
    event: EventSpec | None
    fund: tuple[Fund, ...]
    sweep: tuple[str, ...]
    gas: int | None
    retry: bool | None  # None if the file does not state `on_failure`
    max_failures: int
    keepers: tuple[str, ...]
    state: tuple[StateSpec, ...]
    outside: tuple[OutsideValue, ...]
    reads: tuple[ReadSpec, ...]
    executions: tuple[ExecutionSpec, ...]
    resolver: ResolverSpec | None
    until: Expr | None
    stop_when: Expr | None
    warnings: tuple[str, ...]
    places: dict[str, Place] = field(repr=False, compare=False)  # by key, and "" for the whole

    @property
    def computes(self) -> tuple[Compute, ...]:
        calls = (call for execution in self.executions for call in execution.calls)
        return tuple(call for call in calls if isinstance(call, Compute))

    @property
    def has_own_account(self) -> bool:
        return bool(self.fund or self.sweep)

    def place_of(self, key: str) -> Place:
        return self.places.get(key) or self.places[""]
