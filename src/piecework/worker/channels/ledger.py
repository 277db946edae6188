"""The provider's accounts of its channels: admitting calls by voucher, and charging for them.

It knows nothing of how a call arrives. Every rejection is a `Refusal`.
"""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from piecework.chain.errors import DeploymentError, RpcError
from piecework.chain.registries.channels import ChannelContracts, ChannelState
from piecework.chain.registries.reader import RegistryReader
from piecework.chain.rpc.clock import next_block_time
from piecework.keys.wallet import signer_of
from piecework.protocol.channels.messages import Voucher
from piecework.protocol.channels.signing import ChannelConfig
from piecework.protocol.errors import PieceworkError
from piecework.runtime.coalesce import Coalescer
from piecework.worker.backends.base import Refusal
from piecework.worker.channels.account import UNFUNDED, ChannelAccount
from piecework.worker.channels.store import ChannelStore

# Without a reading of the chain for this long, a withdrawal could be under way unseen.
MAX_STATE_AGE_SECS = 600
READ_SECS = 30

_States = tuple[ChannelState, ChannelState]


@dataclass(frozen=True)
class ChannelTerms:
    """What this provider asks of a channel."""

    provider_id: int
    token: str
    withdraw_delay: int
    unconfirmed_risk: int
    """How much of a channel's unconfirmed deposits may be spent, in atomic units."""


class Ledger:
    def __init__(
        self,
        registry: RegistryReader,
        contracts: ChannelContracts,
        store: ChannelStore,
        terms: ChannelTerms,
    ) -> None:
        self.contracts = contracts
        self.domains = contracts.domains
        self.token = registry.contracts.usdc
        self.terms = terms
        self.store = store
        self.accounts = store.accounts
        self.charged = 0
        """The charges since the worker started."""
        self._registry = registry
        # One request at a time, so that an older reading never replaces a newer one.
        self._reading = Coalescer(self._read_states, concurrency=1)
        self._clock_offset = time.time() - time.monotonic()
        self._quiet: dict[str, asyncio.Event] = {}

    async def close(self) -> None:
        await self._reading.close()

    def now(self) -> int:
        """Return the chain's time: the last reading, plus the time since."""
        return int(time.monotonic() + self._clock_offset)

    # Channels

    def check_config(self, config: ChannelConfig, fee_bps: int) -> str:
        """Return a channel's id, if it would pay this provider. It need not be funded yet."""
        payout = self.domains.payout_of(self.terms.provider_id, fee_bps)
        if (config.receiver, config.receiver_authorizer) != (payout, payout):
            raise Refusal("wrong_receiver", f"This provider's channels are received by {payout}.")
        if config.token != self.terms.token:
            raise Refusal("wrong_receiver", f"This provider is paid in {self.terms.token}.")
        return self.domains.channel_id(config)

    async def open(self, config: ChannelConfig, fee_bps: int) -> ChannelAccount:
        """Read a funded channel from the chain, and return its account."""
        channel_id = self.check_config(config, fee_bps)
        try:
            latest, confirmed = await self._reading(channel_id)
        except PieceworkError:
            raise _chain_unreachable() from None
        if (account := self.accounts.get(channel_id)) is None:
            if latest == UNFUNDED:
                raise Refusal("unknown_channel", "The chain shows no deposit to this channel yet.")
            if latest.deposits == 0:
                raise Refusal("gas_fee_unpaid", "Fund the channel through the channel router.")
            account = ChannelAccount(channel_id, config, fee_bps, self.now())
            account.published = self.store.find_published(channel_id)
            self._observe(account, latest, confirmed)
            self.store.save(account)
        return account

    async def refresh(self, accounts: Sequence[ChannelAccount]) -> None:
        """Read these channels from the chain again. Raises the RPC client's errors."""
        await asyncio.gather(*(self._reading(account.id) for account in accounts))

    def balance_of(self, account: ChannelAccount) -> int:
        """Return how high a channel's total may go."""
        return account.spendable(self.terms.unconfirmed_risk)

    def require_serving(self, account: ChannelAccount) -> None:
        """Raise unless the channel may pay for calls."""
        # A signed refund and a withdrawal could both run, and together take what calls have earned.
        if account.is_refunding or account.has_pending_refund or account.latest.closable_at:
            raise Refusal("channel_closing", "The channel is closing. Open another.")
        if account.config.withdraw_delay < (least := self.terms.withdraw_delay):
            raise Refusal(
                "withdraw_delay_too_short", f"This provider needs a withdraw delay of {least:,} s."
            )
        if account.latest.withdraw_amount and self.balance_of(account) <= account.total:
            raise _being_withdrawn()

    # Calls

    def accept_voucher(self, account: ChannelAccount, voucher: Voucher) -> None:
        """Check a voucher's signature, and keep it if it is the highest. Any order is allowed."""
        digest = self.domains.voucher(account.id, voucher.ceiling)
        if signer_of(digest, voucher.signature) != account.config.payer_authorizer:
            raise Refusal("bad_voucher", "The channel's payer authorizer did not sign the voucher.")
        if account.voucher is None or voucher.ceiling > account.voucher.ceiling:
            account.voucher = voucher

    @contextmanager
    def admit(self, account: ChannelAccount, ceiling: int) -> Iterator[None]:
        """Reserve a call's ceiling until the block ends. Without a `charge`, it costs nothing."""
        self.require_serving(account)
        account.in_flight += ceiling
        try:
            self._require_covered(account, account.committed)
            account.active_at = self.now()
            yield
        finally:
            account.in_flight -= ceiling
            if not account.has_calls and (quiet := self._quiet.pop(account.id, None)):
                quiet.set()

    def charge(self, account: ChannelAccount, amount: int, *, gross: bool = False) -> asyncio.Event:
        """Charge an admitted call, as the last step of its block. No fee goes on a `gross` amount.

        Returns the event that is set once the charge and the voucher would survive a kill.
        """
        if gross:
            account.gross += amount
        else:
            account.charged += amount
            self.store.count_call(amount)
        self.charged += amount
        return self.store.save(account)

    async def wait_for_calls(self, account: ChannelAccount) -> None:
        while account.has_calls:
            await self._quiet.setdefault(account.id, asyncio.Event()).wait()

    def _require_covered(self, account: ChannelAccount, needed: int) -> None:
        if account.read_at is None or time.monotonic() - account.read_at > MAX_STATE_AGE_SECS:
            raise _chain_unreachable()
        if self.store.is_failing:
            raise Refusal("busy", "The provider cannot record charges now.")
        if needed > (ceiling := account.voucher.ceiling if account.voucher else 0):
            raise Refusal(
                "voucher_too_small",
                f"The call needs a voucher for {needed:,} atomic units, not {ceiling:,}.",
            )
        if needed > (balance := self.balance_of(account)):
            if account.latest.withdraw_amount:
                raise _being_withdrawn()
            raise Refusal(
                "insufficient_balance",
                f"The call needs a balance of {needed:,} atomic units, and {balance:,} count so "
                "far. Top the channel up, or wait for its deposit to be confirmed.",
            )

    # The chain

    async def _read_states(self, channel_ids: list[str]) -> list[_States]:
        ids = list(dict.fromkeys(channel_ids))
        try:
            async with asyncio.timeout(READ_SECS):
                latest = await self.contracts.read_states(ids)
                confirmed = await self._read_confirmed(ids) or latest
                self._clock_offset = await next_block_time(self._registry.rpc) - time.monotonic()
        except TimeoutError:
            raise PieceworkError(f"The chain was not read in {READ_SECS} s.") from None
        for channel_id in ids:
            if account := self.accounts.get(channel_id):
                self._observe(account, latest[channel_id], confirmed[channel_id])
        return [(latest[each], confirmed[each]) for each in channel_ids]

    async def _read_confirmed(self, ids: list[str]) -> dict[str, ChannelState] | None:
        """Return the states in the newest confirmed block, or None if that is always the latest."""
        finality = self._registry.finality
        if await finality.confirmations() == 1:
            return None
        try:
            return await self.contracts.read_states(ids, max(0, await finality.height()))
        except (DeploymentError, RpcError):
            # The router is younger than that block, or the endpoint has dropped its state. Claims
            # must go on, so what was last known stands.
            known = self.accounts
            return {each: known[each].confirmed if each in known else UNFUNDED for each in ids}

    def _observe(
        self, account: ChannelAccount, latest: ChannelState, confirmed: ChannelState
    ) -> None:
        if account.read_at is not None and latest.deposits > account.latest.deposits:
            account.active_at = self.now()
            self.store.save(account)
        account.observe(latest, confirmed)
        account.read_at = time.monotonic()


def _chain_unreachable() -> Refusal:
    return Refusal("chain_unreachable", "The provider cannot read the chain now.")


def _being_withdrawn() -> Refusal:
    return Refusal("channel_closing", "The channel's balance is being withdrawn. Open another.")
