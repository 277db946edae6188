"""Extracts outside values from JSON documents exactly, and signs them for one run."""

import asyncio
import math
import re
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction

from piecework.automation.fetching import Fetcher, NoValue
from piecework.automation.state import AutomationState
from piecework.conditions.definition import Definition, Read
from piecework.conditions.language.json_path import parse_path
from piecework.conditions.program import MAX_TEXT
from piecework.conditions.values import MAX_INT, MAX_UINT, MIN_INT, ONE, Type
from piecework.keys.wallet import Wallet
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import from_hex, parse_address, parse_job_id
from piecework.protocol.signing import outside_value_digest

_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,4})?")
# Far more than a word holds, and few enough to be quick.
_MOST_DIGITS = 400


@dataclass(frozen=True, slots=True)
class Gathered:
    """A job's outside values, by their reads' indexes."""

    asked_at: int = 0
    values: dict[int, bytes | None] = field(default_factory=dict)
    problems: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class OutsideValues:
    """Fetches only the values that `signer` can sign, or with no signer all, to be shown."""

    fetcher: Fetcher
    signer: Wallet | None
    chain_id: int
    interpreter: str

    async def gather(self, definition: Definition, now: int) -> Gathered:
        reads = {index: definition.reads[index] for index in definition.outside}
        found = await asyncio.gather(*map(self._value_or_problem, reads.values()))
        values = {i: v if isinstance(v, bytes) else None for i, v in zip(reads, found, strict=True)}
        return Gathered(now, values, tuple(each for each in found if isinstance(each, str)))

    def signed(self, job: AutomationState, gathered: Gathered) -> dict[int, bytes]:
        """Return the signed inputs, by index. They are dated from before the fetch, never after."""
        if self.signer is None:
            return {}
        bodies = {}
        for index, value in gathered.values.items():
            if value is not None:
                about = (job.id, job.revision, index, job.runs, gathered.asked_at)
                digest = outside_value_digest(self.chain_id, self.interpreter, *about, value)
                bodies[index] = gathered.asked_at.to_bytes(8) + self.signer.sign(digest) + value
        return bodies

    async def _value_or_problem(self, read: Read) -> bytes | str:
        try:
            if self.signer is not None and self.signer.address != read.signer:
                raise NoValue(f"only {read.signer} can sign it")
            document = await self.fetcher.fetch(read.url)
            return encode(pick(document, read.path), read.type)
        except NoValue as problem:
            cause = str(problem)
        except Exception as error:  # The URL is untrusted, and the other jobs must go on.
            cause = f"fetching it failed ({type(error).__name__})"
        return f"the outside value {read.name} cannot be had: {cause}"


def pick(document: object, path: str) -> object:
    try:
        steps = parse_path(path)
    except InvalidInput:
        raise NoValue("its path is not valid") from None
    for step in steps:
        if isinstance(document, dict) and str(step) in document:
            document = document[str(step)]
        elif (
            isinstance(document, list)
            and re.fullmatch("[0-9]{1,9}", str(step))
            and int(step) < len(document)
        ):
            document = document[int(step)]
        else:
            raise NoValue("the answer has nothing at its path")
    return document


def encode(value: object, kind: Type) -> bytes:
    """Return a word, or a string's bytes. Only a decimal is rounded: it is cut to 18 places."""
    try:
        match kind, value:
            case Type.UINT | Type.INT | Type.DECIMAL, Decimal() | str():
                return _number(value, kind)
            case Type.BOOL, bool():
                return int(value).to_bytes(32)
            case Type.ADDRESS, str():
                return from_hex(parse_address(value)).rjust(32, b"\0")
            case Type.BYTES32, str():
                return from_hex(parse_job_id(value))
            case Type.STRING, str() if len(value.encode()) <= MAX_TEXT:
                return value.encode()
    except ValueError:
        pass
    raise NoValue(f"what is at its path does not fit the type {kind}")


def _number(value: Decimal | str, kind: Type) -> bytes:
    # Many APIs quote their numbers, to keep them from being read as floats.
    if isinstance(value, str) and not _NUMBER.fullmatch(value):
        raise ValueError
    _, digits, exponent = (number := Decimal(value)).as_tuple()
    if not isinstance(exponent, int) or max(len(digits), abs(exponent)) > _MOST_DIGITS:
        raise ValueError
    exact = Fraction(number)
    word = math.trunc(exact * ONE if kind is Type.DECIMAL else exact)
    least, most = (0, MAX_UINT) if kind is Type.UINT else (MIN_INT, MAX_INT)
    if not least <= word <= most or (kind is not Type.DECIMAL and word != exact):
        raise ValueError
    return word.to_bytes(32, signed=word < 0)
