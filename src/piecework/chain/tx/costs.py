"""What a transaction costs in the native currency, a rollup's data fee included."""

from dataclasses import dataclass

from piecework.chain.errors import Reverted
from piecework.chain.rpc.blocks import get_header
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.policy import (
    INTRINSIC_GAS,
    MAX_TRANSACTION_GAS,
    GasFees,
    Policy,
    market_fees,
    max_gas,
)
from piecework.chain.tx.transactions import suggested_tip
from piecework.keys.accounts import DEVELOPMENT_CHAIN_ID
from piecework.protocol.ids import from_hex, keccak, to_hex
from piecework.protocol.money import format_amount
from piecework.runtime.tasks import all_of

WEI_PER_ETH = 10**18
OP_GAS_PRICE_ORACLE = "0x420000000000000000000000000000000000000f"
ARBITRUM_GAS_INFO = "0x000000000000000000000000000000000000006c"

_GAS_PER_BYTE = 16
# An unsigned transaction without its data, and the selector and list header of a batch.
_ENVELOPE_BYTES = 120
_SAMPLE_BYTES = 1_000
_SAMPLE_GAS = 1_000_000

# Post, claim and settle of a wallet-funded job. The first covers one through a node with Circle's
# USDC, as a test measures. The second is with the cheaper development token, and so a lower bound.
JOB_GAS = 456_000
_BATCHED_JOB_GAS = 173_000
_JOB_BYTES = 1_400
# A channel's deposit, an interim claim, a refund with its claim, and a payout. With the development
# token they take 613,000, as a test measures.
CHANNEL_GAS = 700_000
_CHANNEL_BYTES = 2_800

# Tokens for one unit of a native currency with no stated price. A cautious bound, not a quote.
_ASSUMED_NATIVE_PRICE = 5_000


@dataclass(frozen=True, slots=True)
class Prices:
    """Current gas and data prices, in wei."""

    base_fee: int
    fees: GasFees
    """The fee fields that the sender would sign now."""
    per_gas: int
    per_byte: int = 0
    per_transaction: int = 0
    gas_ceiling: int = MAX_TRANSACTION_GAS
    data_in_gas: bool = False
    """Whether a receipt's gas includes the charge for data, as on Arbitrum."""

    @property
    def overhead(self) -> int:
        """What a transaction costs before its first line."""
        return self.per_transaction + self.of_line(INTRINSIC_GAS, _ENVELOPE_BYTES)

    def of_line(self, gas: int, size: int) -> int:
        return (gas + _GAS_PER_BYTE * size) * self.per_gas + size * self.per_byte

    def of_mined(self, gas_used: int, size: int) -> int:
        """Return the cost of a receipt's gas, which already counts the base and the bytes."""
        return gas_used * self.per_gas + (0 if self.data_in_gas else self.of_data(size))

    def of_data(self, size: int) -> int:
        """Return a rollup's charge for a transaction that carries `size` bytes."""
        return self.per_transaction + (size + _ENVELOPE_BYTES) * self.per_byte


def transaction_gas(data: bytes, execution: int) -> int:
    """Return the gas of a transaction whose call uses `execution`, with EIP-7623's floor."""
    tokens = 4 * len(data) - 3 * data.count(0)
    return INTRINSIC_GAS + max(4 * tokens + execution, 10 * tokens)


def line_gas(total: int, size: int) -> int:
    """Return the gas for `of_line` at which a transaction of one line comes to `total`."""
    return total - INTRINSIC_GAS - _GAS_PER_BYTE * size


def in_wei(reward: int, coin_price: int) -> int:
    """Return what `reward` buys if one ETH costs `coin_price`. Both are atomic token units."""
    return reward * WEI_PER_ETH // coin_price


def assumed_native_price(chain_id: int, decimals: int) -> int:
    """Return a high price for one ETH, in atomic units of a token worth a dollar."""
    if chain_id == DEVELOPMENT_CHAIN_ID:
        return 1
    return int(_ASSUMED_NATIVE_PRICE * 10**decimals)


def cost_of_job(prices: Prices) -> int:
    """Return the wei for a compute job whose three steps are a transaction each."""
    return 3 * prices.of_mined(JOB_GAS // 3, _JOB_BYTES // 3)


def cost_of_batched_job(prices: Prices) -> int:
    """Return the least wei for a compute job in full batches."""
    return prices.of_mined(_BATCHED_JOB_GAS, _JOB_BYTES)


def cost_of_channel(prices: Prices) -> int:
    """Return the wei for the four transactions that one channel deposit's gas fee covers."""
    return 4 * prices.of_mined(CHANNEL_GAS // 4, _CHANNEL_BYTES // 4)


def format_native(wei: int) -> str:
    """Format wei as whole ETH, rounded up to four significant digits."""
    unit = 10 ** max(0, len(str(wei)) - 4)
    return format_amount(-(-wei // unit) * unit, 18)


async def current_fees(rpc: Rpc, base_fee: int, policy: Policy) -> GasFees:
    """Return the fee fields that a sender with `policy` would sign now."""
    return market_fees(base_fee, await suggested_tip(rpc), policy)


def effective_gas_price(fees: GasFees, base_fee: int) -> int:
    """Return what a unit of gas costs under EIP-1559.

    A fee cap below the base fee makes it no cheaper.
    """
    return max(base_fee, min(fees.max_fee, base_fee + fees.tip))


async def current_prices(rpc: Rpc, policy: Policy) -> Prices:
    """Return what a sender with `policy` would pay now."""
    head = await get_header(rpc)
    fees = await current_fees(rpc, head.base_fee, policy)
    per_gas, per_byte, per_transaction = effective_gas_price(fees, head.base_fee), 0, 0
    # Only on its own rollup does each of these addresses have code.
    empty, sample, operator, arbitrum = await all_of(
        [
            read_words(rpc, OP_GAS_PRICE_ORACLE, "getL1FeeUpperBound(uint256)", 0),
            read_words(rpc, OP_GAS_PRICE_ORACLE, "getL1FeeUpperBound(uint256)", _SAMPLE_BYTES),
            read_words(rpc, OP_GAS_PRICE_ORACLE, "getOperatorFee(uint256)", _SAMPLE_GAS),
            read_words(rpc, ARBITRUM_GAS_INFO, "getPricesInWei()"),
        ]
    )
    if empty and sample:
        per_gas += -(-operator[0] // _SAMPLE_GAS) if operator else 0
        per_transaction, per_byte = empty[0], -((empty[0] - sample[0]) // _SAMPLE_BYTES)
    elif len(arbitrum) > 1:
        per_transaction, per_byte = arbitrum[:2]
    ceiling = min(max_gas(head.base_fee, fees.tip, policy), head.gas_limit)
    return Prices(
        head.base_fee, fees, per_gas, per_byte, per_transaction, ceiling, len(arbitrum) > 1
    )


async def read_words(rpc: Rpc, address: str, signature: str, *arguments: int) -> list[int]:
    """Return the words that a function of words returns, or none if it reverts."""
    data = keccak(signature.encode())[:4] + b"".join(each.to_bytes(32) for each in arguments)
    try:
        result = from_hex(
            await rpc.call("eth_call", {"to": address, "data": to_hex(data)}, "latest")
        )
    except Reverted:
        return []
    return [int.from_bytes(result[at : at + 32]) for at in range(0, len(result), 32)]
