"""What an automation's account holds, against what its calls send."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass

from piecework.conditions import Mode, ReadRequest, encode_call
from piecework.protocol.ids import ZERO_ADDRESS, keccak
from piecework.protocol.money import NATIVE_DECIMALS, format_amount

ReadOne = Callable[[ReadRequest], Awaitable[bytes | None]]

_READ_GAS = 200_000
_MOST_DECIMALS = 77
_TRANSFER, _APPROVE = (
    keccak(f"{name}(address,uint256)".encode())[:4] for name in ("transfer", "approve")
)
# An allowance this large means "any amount".
_UNLIMITED = 2**95


@dataclass(frozen=True, slots=True)
class Shortfall:
    account: str
    token: str
    """Zero is the native currency."""
    decimals: int
    held: int
    needed: int
    """Zero if that is not known."""

    def __str__(self) -> str:
        held, needed = (format_amount(each, self.decimals) for each in (self.held, self.needed))
        text = f"its account {self.account} holds {held} of {token_name(self.token)}"
        return text + (f", and a run needs {needed}" if self.needed else ", so it is empty")


def token_name(token: str) -> str:
    return "the native currency" if token == ZERO_ADDRESS else f"the token {token}"


def needs_of(calls: Iterable[tuple[str, int, bytes]]) -> Counter[str]:
    """Return what calls take from their account, up to the first that may bring something in."""
    needs = Counter[str]()
    for target, value, data in calls:
        needs[ZERO_ADDRESS] += value
        if len(data) == 68 and data[:4] in (_TRANSFER, _APPROVE):
            amount = int.from_bytes(data[36:])
            needs[target] += amount if data[:4] == _TRANSFER or amount < _UNLIMITED else 0
        elif data:
            break
    return +needs


def balance_read(token: str, account: str) -> ReadRequest:
    if token == ZERO_ADDRESS:
        return ReadRequest(Mode.BALANCE, account, b"", _READ_GAS)
    return ReadRequest(Mode.STATIC, token, encode_call("balanceOf(address)", [account]), _READ_GAS)


def reads_balance(requests: Iterable[ReadRequest], token: str, account: str) -> bool:
    wanted = balance_read(token, account)
    return any((each.target, each.data) == (wanted.target, wanted.data) for each in requests)


async def first_shortfall(
    read: ReadOne, account: str, needs: Sequence[tuple[str, int]]
) -> Shortfall | None:
    """Return the first token of which the account holds less than is needed, or nothing at all."""
    for token, needed in needs:
        held = word_in(await read(balance_read(token, account)))
        if held is not None and held < max(needed, 1):
            return Shortfall(account, token, await decimals_of(token, read), held, needed)
    return None


async def decimals_of(token: str, read: ReadOne) -> int:
    """Return a token's decimals, or zero if it states none that can be used."""
    if token == ZERO_ADDRESS:
        return NATIVE_DECIMALS
    request = ReadRequest(Mode.STATIC, token, encode_call("decimals()", []), _READ_GAS)
    decimals = word_in(await read(request)) or 0
    return decimals if decimals <= _MOST_DECIMALS else 0


def word_in(data: bytes | None) -> int | None:
    return int.from_bytes(data[:32]) if data and len(data) >= 32 else None
