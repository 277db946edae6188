"""Measures an endpoint's limits on fees, whatever words it rejects a transaction in.

Clients check fees before they check the balance. So transactions from a new, empty key show
at which fees a rejection stops coming, and none of them can be mined or cost anything.
"""

import logging
import math
import re
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from piecework.chain.errors import ChainError, ChainUnreachable, Reverted, RpcError
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.retries import retry_delay
from piecework.chain.tx import transactions
from piecework.chain.tx.journal import TxRecord
from piecework.chain.tx.policy import GWEI, INTRINSIC_GAS, GasFees, Policy, market_fees
from piecework.keys.wallet import Wallet
from piecework.protocol.ids import ZERO_ADDRESS
from piecework.runtime.retry import Backoff, retry

log = logging.getLogger(__name__)

_ATTEMPTS = 3
_HIGHEST_MINIMUM = 1_000 * GWEI


class _Kind(Enum):
    MIN_FEE_CAP = "a fee cap of at least"
    MIN_TIP = "a tip of at least"
    MAX_TX_FEE = "gas times fee cap of at most"


class _Probe(NamedTuple):
    gas: int
    fees: GasFees


@dataclass(slots=True)
class _Limit:
    wei: int
    wording: str
    just_past_it: _Probe
    checked_at: float


def wording_of(message: str) -> str:
    """Return the message without what varies between transactions: amounts, addresses and ids."""
    return " ".join(word for word in message.split() if not re.search(r"\d", word))


class FeeLimits:
    def __init__(self, rpc: Rpc, chain_id: int, policy: Policy) -> None:
        self._rpc = rpc
        self._chain_id = chain_id
        self._policy = policy
        self._limits: dict[_Kind, _Limit] = {}
        self._unexplained = ("", -math.inf)
        """The wording of the last search that found nothing, and when."""

    @property
    def policy(self) -> Policy:
        """The operator's policy, with the limits that are known."""
        wei = {kind: limit.wei for kind, limit in self._limits.items()}
        least = GasFees(wei.get(_Kind.MIN_FEE_CAP, 0), wei.get(_Kind.MIN_TIP, 0))
        return replace(self._policy, min_fees=least, max_tx_fee=wei.get(_Kind.MAX_TX_FEE))

    def explains(self, gas: int, fees: GasFees, message: str) -> bool:
        """Return whether a known limit is why the transaction was rejected with `message`."""
        policy = self.policy
        broken = {
            _Kind.MIN_FEE_CAP: fees.max_fee < policy.min_fees.max_fee,
            _Kind.MIN_TIP: fees.tip < policy.min_fees.tip,
            _Kind.MAX_TX_FEE: gas * fees.max_fee > (policy.max_tx_fee or math.inf),
        }
        wording = wording_of(message)
        return any(broken[kind] and each.wording == wording for kind, each in self._limits.items())

    async def learn(self, gas: int, fees: GasFees, message: str) -> bool:
        """Search for the limit behind a rejection. Returns whether there is one."""
        wording, (last, searched_at) = wording_of(message), self._unexplained
        if wording == last and time.monotonic() - searched_at < self._policy.bump_after:
            return False
        with suppress(ChainUnreachable):
            if await self._find(gas, fees, wording):
                return True
        self._unexplained = (wording, time.monotonic())
        return False

    async def discover(self, gas: int, base_fee: int, tip: int) -> None:
        """Learn the limits that a transaction would meet, without sending it."""
        for _ in _Kind:
            fees = market_fees(base_fee, tip, self.policy.for_gas(gas))
            wording = await self._rejection_of(_Probe(gas, fees))
            if wording is None or not await self._find(gas, fees, wording):
                return

    async def refresh(self) -> None:
        """Forget a limit that has been lifted, or that belonged to another endpoint."""
        for kind, limit in list(self._limits.items()):
            if time.monotonic() - limit.checked_at >= self._policy.patience:
                limit.checked_at = time.monotonic()
                with suppress(ChainError):
                    if await self._rejection_of(limit.just_past_it) != limit.wording:
                        self._limits.pop(kind, None)

    async def _find(self, gas: int, fees: GasFees, wording: str) -> bool:
        def with_fee_cap(wei: int) -> _Probe:
            return _Probe(INTRINSIC_GAS, GasFees(wei, fees.tip))

        def with_tip(wei: int) -> _Probe:
            return _Probe(INTRINSIC_GAS, GasFees(fees.max_fee - fees.tip + wei, wei))

        def with_total(wei: int) -> _Probe:
            return _Probe(gas, GasFees(wei // gas, min(fees.tip, wei // gas)))

        # Only the cap on the total depends on the gas.
        if await self._rejection_of(_Probe(INTRINSIC_GAS, fees)) != wording:
            totals = _steps(gas * fees.max_fee, gas)
            return await self._bisect(_Kind.MAX_TX_FEE, wording, totals, with_total)
        top = max(_HIGHEST_MINIMUM, self._policy.max_priority_fee_per_gas)
        fee_caps, tips = _steps(fees.max_fee, max(top, fees.max_fee)), _steps(fees.tip, top)
        if await self._bisect(_Kind.MIN_FEE_CAP, wording, fee_caps, with_fee_cap):
            return True
        return await self._bisect(_Kind.MIN_TIP, wording, tips, with_tip)

    async def _bisect(
        self, kind: _Kind, wording: str, amounts: Sequence[int], probe: Callable[[int], _Probe]
    ) -> bool:
        """Keep the first of `amounts` at which the rejection stops, if it does."""

        async def is_rejected(at: int) -> bool:
            return await self._rejection_of(probe(amounts[at])) == wording

        async def stops_between(low: int, high: int) -> bool:
            return not await is_rejected(high) and await is_rejected(low)

        low, high = 0, len(amounts) - 1
        if not await stops_between(low, high):
            return False
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if await is_rejected(middle) else (low, middle)
        # Asked again, since an outage that ends during the search looks like a limit.
        if not await stops_between(low, high):
            return False
        self._limits[kind] = _Limit(amounts[high], wording, probe(amounts[low]), time.monotonic())
        facts = {"limit": kind.value, "wei": amounts[high]}
        log.info("The RPC endpoint requires %(limit)s %(wei)d wei.", facts)
        return True

    async def _rejection_of(self, probe: _Probe) -> str | None:
        """Return the wording in which the endpoint rejects such a transaction from an empty key."""
        wallet = Wallet(secrets.token_bytes(32))
        transfer = TxRecord(
            chain_id=self._chain_id,
            sender=wallet.address,
            key=None,
            to=ZERO_ADDRESS,
            data=b"",
            value=1,  # So that it is unfunded even where gas is free.
            gas=probe.gas,
            nonce=0,
        )
        try:
            await retry(
                lambda: transactions.broadcast(self._rpc, wallet, transfer, probe.fees),
                when=lambda error: isinstance(error, ChainUnreachable),
                attempts=_ATTEMPTS,
                backoff=Backoff(0, 0),
                at_least=retry_delay,
            )
        except (RpcError, Reverted) as error:
            return wording_of(error.message)
        return None


def _steps(first: int, last: int) -> list[int]:
    """Return `first`, `last` and, between them, every number of three significant digits."""
    low, high = sorted((first, last))
    rounded = {digits * 10**zeros for zeros in range(len(str(high))) for digits in range(1000)}
    between = sorted((each for each in rounded if low < each < high), reverse=first > last)
    return [first, *between, last]
