"""Reads of the automation registry, and of the tokens that it moves."""

from typing import NamedTuple

from piecework.chain.deployment import Deployment
from piecework.chain.errors import DeploymentError, Reverted
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.contract import Contract
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import from_hex, keccak
from piecework.protocol.money import format_amount

DEFAULT_SALT = bytes(32)


class FeeSettings(NamedTuple):
    """The contract's `Fees`. Amounts are atomic units, and `max_duration` is seconds."""

    creation_min: int
    creation_max: int
    queue_low: int
    queue_high: int
    maintenance_min: int
    maintenance_max: int
    days_low: int
    days_high: int
    protocol_bps: int
    protocol_min: int
    cancellation_bps: int
    eviction_reward: int
    min_reward: int
    max_duration: int

    def creation_fee(self, queue_length: int) -> int:
        place = min(max(queue_length, self.queue_low), self.queue_high) - self.queue_low
        rise = (self.creation_max - self.creation_min) * place
        return self.creation_min + rise // (self.queue_high - self.queue_low)


class AutomationRow(NamedTuple):
    """What `getJob` returns."""

    status: int
    ended: bool
    owner: str
    account: str
    revision: int
    definition_hash: bytes
    created_at: int
    expires_at: int
    budget: int
    runs: int
    failures: int
    last_run_at: int
    eviction_reward: int
    fee_version: int


def salt_of(text: str | None) -> bytes:
    """Return the salt for a text: 0x and 64 hex digits as they are, and any other text hashed."""
    if text is None:
        return DEFAULT_SALT
    if not text.strip():
        raise InvalidInput("The salt is empty. Give a word, or leave the salt out.")
    digits = text.lower().removeprefix("0x")
    if len(text) == 66 and len(digits) == 64 and set(digits) <= set("0123456789abcdef"):
        return from_hex(digits)
    return keccak(text.encode(errors="surrogateescape"))


class AutomationRegistry:
    def __init__(self, rpc: Rpc, deployment: Deployment) -> None:
        self.rpc = rpc
        self.deployment = deployment
        self.contracts = Contracts(rpc, deployment)
        self.contract = self.contracts.automation_registry
        self.payment_token = deployment.contracts.usdc
        self._decimals: dict[str, int] = {}

    @property
    def decimals(self) -> int:
        """The payment token's decimals, once `verify` has run."""
        return self._decimals[self.payment_token]

    async def verify(self) -> None:
        if self.payment_token not in self._decimals:
            await self.contracts.verify()
            await self.decimals_of(self.payment_token)

    def tokens(self, atomic: int) -> str:
        return format_amount(atomic, self.decimals)

    async def fee_settings(self, version: int | None = None) -> FeeSettings:
        version = version or await self.contract.read("feeVersion")
        return FeeSettings(*await self.contract.read("feesAt", version))

    async def fees_of(self, automation_id: int) -> FeeSettings:
        """Return the fees that an automation was created under."""
        return await self.fee_settings((await self.row(automation_id)).fee_version)

    async def row(self, automation_id: int) -> AutomationRow:
        return AutomationRow(*await self.contract.read("getJob", automation_id))

    async def account_of(self, owner: str, salt: bytes) -> str:
        account: str = await self.contract.read("accountOf", owner, salt)
        return account

    async def has_code(self, address: str) -> bool:
        return bool(from_hex(await self.rpc.call("eth_getCode", address, "latest")))

    def token(self, address: str) -> Contract:
        # The development token has the whole of ERC-20.
        return Contract(self.rpc, "DevToken", address)

    async def read_token(self, address: str, function: str, *args: object) -> int:
        try:
            return int(await self.token(address).read(function, *args))
        except (Reverted, DeploymentError):
            raise InvalidInput(
                f"{address} does not implement `{function}` as an ERC-20 token does. Check the "
                "address, and that it is one on this chain."
            ) from None

    async def decimals_of(self, address: str) -> int:
        if address not in self._decimals:
            self._decimals[address] = await self.read_token(address, "decimals")
        return self._decimals[address]
