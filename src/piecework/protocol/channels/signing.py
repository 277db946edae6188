"""A channel's identity, and the EIP-712 digest of everything that is signed for one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from piecework.protocol.ids import from_hex, keccak, to_hex
from piecework.protocol.typed_data import contract_separator, digest, hash_struct, hash_text

# x402's contracts have these CREATE2 addresses on every chain, and stock clients know no others.
CANONICAL_ESCROW = "0x4020074e9df2ce1dee5a9c1b5c3f541d02a10003"
CANONICAL_COLLECTOR = "0x4020806089470a89826cb9fb1f4059150b550004"
MIN_WITHDRAW_DELAY, MAX_WITHDRAW_DELAY = 900, 2_592_000

CHANNEL_CONFIG = (
    "ChannelConfig(address payer,address payerAuthorizer,address receiver,"
    "address receiverAuthorizer,address token,uint40 withdrawDelay,bytes32 salt)"
)
VOUCHER = "Voucher(bytes32 channelId,uint128 maxClaimableAmount)"
REFUND = "Refund(bytes32 channelId,uint256 nonce,uint128 amount)"
CLAIM_ENTRY = "ClaimEntry(bytes32 channelId,uint128 maxClaimableAmount,uint128 totalClaimed)"
CLAIM_BATCH = f"ClaimBatch(ClaimEntry[] claims){CLAIM_ENTRY}"
SPONSOR_DEPOSIT = (
    "SponsorDeposit(bytes32 channelId,uint128 amount,uint128 gasFee,bytes collectorData)"
)
CLOSE_CHANNEL = "CloseChannel(bytes32 channelId)"
SET_PAYOUT_ADDRESS = "SetPayoutAddress(uint32 providerId,address payee,uint256 nonce)"
HANDSHAKE = "Handshake(uint32 providerId,bytes32 sessionId)"
ATTACH = "Attach(bytes32 channelId,bytes32 sessionId)"
CALL_RECEIPT = (
    "CallReceipt(bytes32 channelId,bytes32 requestId,uint32 providerId,string model,"
    "bytes32 requestHash,bytes32 responseHash,uint32 unitsIn,uint32 unitsOut,uint128 charge)"
)

_PROXY_HEAD = bytes.fromhex("604780600a3d393df3fe363d3d373d3d3d363d73")
_PROXY_TAIL = bytes.fromhex("5af43d82803e903d91602b57fd5bf3")

Address = Annotated[str, StringConstraints(pattern="^0x[0-9a-fA-F]{40}$", to_lower=True)]
Hash = Annotated[str, StringConstraints(pattern="^0x[0-9a-fA-F]{64}$", to_lower=True)]


class ChannelConfig(BaseModel):
    """The terms that a channel's id is the digest of. The escrow never stores them."""

    model_config = ConfigDict(frozen=True)

    payer: Address
    payer_authorizer: Address
    """Signs the vouchers: the payer's own key, or a session key that a Safe has funded."""
    receiver: Address
    receiver_authorizer: Address
    token: Address
    withdraw_delay: Annotated[int, Field(strict=True, ge=MIN_WITHDRAW_DELAY, le=MAX_WITHDRAW_DELAY)]
    salt: Hash

    @property
    def values(self) -> tuple[str, str, str, str, str, int, bytes]:
        """The fields in the contract's order."""
        parties = (self.payer, self.payer_authorizer, self.receiver, self.receiver_authorizer)
        return (*parties, self.token, self.withdraw_delay, from_hex(self.salt))


@dataclass(frozen=True, slots=True)
class CallReceipt:
    """What a provider signs at the end of each call."""

    channel_id: str
    request_id: bytes
    provider_id: int
    model: str
    request_hash: bytes
    """SHA-256 of the request's bytes."""
    response_hash: bytes
    """SHA-256 of the response's bytes, or of a stream's chunks, each followed by a newline."""
    units_in: int
    units_out: int
    charge: int
    """The provider's price for the call, without the market's fee."""


@dataclass(frozen=True)
class ChannelDomains:
    """The signing domains of one deployment's channels."""

    chain_id: int
    escrow: str
    router: str
    payout_code: str

    def payout_of(self, provider_id: int, fee_bps: int) -> str:
        """Return the address of a provider's payout contract, which receives its channels."""
        router = from_hex(self.router)
        terms = router + provider_id.to_bytes(4) + fee_bps.to_bytes(2)
        code = _PROXY_HEAD + from_hex(self.payout_code) + _PROXY_TAIL + terms
        return to_hex(keccak(b"\xff" + router + bytes(32) + keccak(code))[12:])

    def channel_id(self, config: ChannelConfig) -> str:
        return to_hex(digest(self._escrow, CHANNEL_CONFIG, *config.values))

    def voucher(self, channel_id: str, ceiling: int) -> bytes:
        return digest(self._escrow, VOUCHER, channel_id, ceiling)

    def refund(self, channel_id: str, nonce: int, amount: int) -> bytes:
        return digest(self._escrow, REFUND, channel_id, nonce, amount)

    def claim_batch(self, entries: Sequence[tuple[str, int, int]]) -> bytes:
        """Hash claims. Each is a channel's id, its voucher's ceiling, and the total to claim."""
        hashes = b"".join(hash_struct(CLAIM_ENTRY, *entry) for entry in entries)
        return digest(self._escrow, CLAIM_BATCH, keccak(hashes))

    def sponsor_deposit(self, channel_id: str, amount: int, gas_fee: int, data: bytes) -> bytes:
        return digest(self._router, SPONSOR_DEPOSIT, channel_id, amount, gas_fee, keccak(data))

    def close_channel(self, channel_id: str) -> bytes:
        return digest(self._router, CLOSE_CHANNEL, channel_id)

    def set_payout_address(self, provider_id: int, payee: str, nonce: int) -> bytes:
        return digest(self._router, SET_PAYOUT_ADDRESS, provider_id, payee, nonce)

    def handshake(self, provider_id: int, session_id: bytes) -> bytes:
        """Hash what the operator signs, to prove that the session's other end is the provider."""
        return digest(self._router, HANDSHAKE, provider_id, session_id)

    def attach(self, channel_id: str, session_id: bytes) -> bytes:
        """Hash what a payer's authorizer signs to use a channel. Claims make vouchers public."""
        return digest(self._router, ATTACH, channel_id, session_id)

    def receipt(self, receipt: CallReceipt) -> bytes:
        call = (receipt.channel_id, receipt.request_id, receipt.provider_id)
        content = (hash_text(receipt.model), receipt.request_hash, receipt.response_hash)
        billing = (receipt.units_in, receipt.units_out, receipt.charge)
        return digest(self._router, CALL_RECEIPT, *call, *content, *billing)

    @cached_property
    def _escrow(self) -> bytes:
        return contract_separator("x402 Batch Settlement", "1", self.chain_id, self.escrow)

    @cached_property
    def _router(self) -> bytes:
        return contract_separator("piecework Channels", "2", self.chain_id, self.router)


def deposit_nonce(channel_id: str, amount: int, salt: bytes) -> bytes:
    """Return the ERC-3009 nonce of a deposit through the router."""
    return keccak(from_hex(channel_id) + amount.to_bytes(32) + salt)


def collector_nonce(channel_id: str, salt: bytes) -> bytes:
    """Return the ERC-3009 nonce of a stock x402 client's deposit."""
    return keccak(from_hex(channel_id) + salt)
