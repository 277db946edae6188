"""x402's three HTTP headers, each the base64 of JSON. No I/O."""

import base64
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError
from pydantic.alias_generators import to_camel

from piecework.protocol.channels.signing import ChannelConfig, Hash
from piecework.protocol.errors import PieceworkError
from piecework.protocol.ids import from_hex
from piecework.protocol.payloads import JsonObject, compact_json
from piecework.protocol.wire.channels import MAX_COLLECTOR_DATA_BYTES

PAYMENT_REQUIRED = "payment-required"
PAYMENT_SIGNATURE = "payment-signature"
PAYMENT_RESPONSE = "payment-response"
SCHEME = "batch-settlement"
MAX_HEADER_BYTES = 16 * 2**10

_ERROR_PREFIX = "invalid_batch_settlement_evm_"
# The collector's data has five words before the signature.
_MAX_SIGNATURE_BYTES = MAX_COLLECTOR_DATA_BYTES - 5 * 32


class PaymentRejected(PieceworkError):
    """A payment is not accepted. `error` is x402's name for why, and `extra` joins the offer's."""

    def __init__(self, reason: str, message: str, extra: JsonObject | None = None) -> None:
        super().__init__(message)
        self.error = _ERROR_PREFIX + reason
        self.extra = extra or {}


_Uint128 = Annotated[int, Field(ge=0, lt=2**128)]
_Uint256 = Annotated[int, Field(ge=0, lt=2**256)]
_Signature = Annotated[
    str,
    StringConstraints(pattern="^0x([0-9a-fA-F]{2})*$", max_length=2 + 2 * _MAX_SIGNATURE_BYTES),
]


class _CamelCase(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class _StockConfig(ChannelConfig):
    model_config = ConfigDict(alias_generator=to_camel)

    # Any other delay than the offer's has an error of its own.
    withdraw_delay: Annotated[int, Field(strict=True, ge=0, lt=2**40)]


class StockVoucher(_CamelCase):
    channel_id: Hash
    max_claimable_amount: _Uint128
    signature: _Signature


class Erc3009Authorization(_CamelCase):
    valid_after: _Uint256
    valid_before: _Uint256
    salt: Hash
    signature: _Signature

    @property
    def collector_data(self) -> bytes:
        """The ABI encoding that x402's ERC-3009 collector takes."""
        signature = from_hex(self.signature)
        words = (self.valid_after, self.valid_before, int(self.salt, 16), 4 * 32, len(signature))
        return (
            b"".join(word.to_bytes(32) for word in words) + signature + bytes(-len(signature) % 32)
        )


class _DepositAuthorization(BaseModel):
    erc3009: Erc3009Authorization = Field(alias="erc3009Authorization")


class StockDeposit(_CamelCase):
    amount: _Uint128
    authorization: _DepositAuthorization


class StockPayment(_CamelCase):
    """The `payload` of a PAYMENT-SIGNATURE header."""

    type: Literal["voucher", "deposit", "refund"]
    channel_config: _StockConfig
    voucher: StockVoucher
    deposit: StockDeposit | None = None
    amount: Annotated[str, Field(max_length=80)] | None = None
    """Of a refund. Without it, all that is free."""

    @property
    def config(self) -> ChannelConfig:
        return ChannelConfig.model_construct(**dict(self.channel_config))


class _Accepted(BaseModel):
    scheme: str
    network: str


class _Envelope(BaseModel):
    version: Literal[2] = Field(alias="x402Version")
    accepted: _Accepted
    payload: StockPayment


def encode_header(value: JsonObject) -> str:
    return base64.b64encode(compact_json(value)).decode()


def decode_payment(header: str, network: str) -> StockPayment:
    """Return the payment in a PAYMENT-SIGNATURE header, or raise `PaymentRejected`."""
    if len(header) > MAX_HEADER_BYTES:
        raise PaymentRejected("payload_type", f"The payment passed {MAX_HEADER_BYTES:,} bytes.")
    try:
        envelope = _Envelope.model_validate_json(base64.b64decode(header, validate=True))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "JSON"
        problem = f"The payment's {where} is malformed. {first['msg']}."
        raise PaymentRejected("payload_type", problem) from None
    except ValueError:
        raise PaymentRejected("payload_type", "The payment is not base64.") from None
    if envelope.accepted.scheme != SCHEME:
        raise PaymentRejected("scheme", f"Only the scheme {SCHEME} is accepted.")
    if envelope.accepted.network != network:
        raise PaymentRejected("network_mismatch", f"Only the network {network} is accepted.")
    payment = envelope.payload
    if (payment.type == "deposit") != (payment.deposit is not None):
        raise PaymentRejected("deposit_payload", "`deposit` goes with the type deposit alone.")
    return payment
