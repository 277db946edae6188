"""Stateless helpers: signing, gas estimates, nonces, balances and receipts."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import rlp

from piecework.chain.abi.calls import Call
from piecework.chain.errors import ChainError, Reverted, RpcError
from piecework.chain.rpc.blocks import BlockRef, get_header
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.clock import time_override
from piecework.chain.rpc.simulation import in_next_block
from piecework.chain.tx.journal import TxReceipt, TxRecord, Version
from piecework.chain.tx.policy import MAX_TRANSACTION_GAS, GasFees
from piecework.keys.signer import Signer
from piecework.protocol.ids import from_hex, keccak, to_hex

_OUT_OF_GAS = re.compile(r"out ?of ?gas|gas required exceeds|exceeds block gas limit", re.I)
_EIP_1559 = b"\x02"
_GAS_RESOLUTION = 20_000


class TooMuchGas(ChainError):
    """The call does not fit one transaction. Nothing was signed."""

    def __init__(self, ceiling: int) -> None:
        super().__init__(
            f"The call needs more than the {ceiling:,} gas that one transaction may use: split it."
        )


def sign(signer: Signer, record: TxRecord, fees: GasFees) -> tuple[str, str]:
    """Return the hash and the raw form of an EIP-1559 transaction.

    Tests hold it to eth-account's.
    """
    prices = [record.chain_id, record.nonce, fees.tip, fees.max_fee, record.gas]
    fields = [*prices, from_hex(record.to or ""), record.value, record.data, []]
    signature = signer.sign(keccak(_EIP_1559 + rlp.encode(fields)))
    r, s, parity = (
        int.from_bytes(signature[:32]),
        int.from_bytes(signature[32:64]),
        signature[64] - 27,
    )
    raw = _EIP_1559 + rlp.encode([*fields, parity, r, s])
    return to_hex(keccak(raw)), to_hex(raw)


async def broadcast(rpc: Rpc, signer: Signer, record: TxRecord, fees: GasFees) -> None:
    await rpc.call("eth_sendRawTransaction", sign(signer, record, fees)[1])


async def estimate_gas(rpc: Rpc, call: Call, sender: str) -> int:
    """Return the gas that `call` needs in the next block. Raises Reverted or TooMuchGas."""
    request = call.as_request(sender)
    if time_override(rpc):  # Only recent versions of reth let an estimate override the time.
        return await _search_for_gas(rpc, request)
    try:
        return int(await in_next_block(rpc, "eth_estimateGas", request), 16)
    except (RpcError, Reverted):
        # Some clients give up on a call that reverts at a low limit, so the call itself is asked.
        return await _search_for_gas(rpc, request)


async def _search_for_gas(rpc: Rpc, request: dict[str, str]) -> int:
    too_little, enough = 0, min(MAX_TRANSACTION_GAS, (await get_header(rpc)).gas_limit)
    try:
        await in_next_block(rpc, "eth_call", {**request, "gas": hex(enough)})
    except RpcError as error:
        if _OUT_OF_GAS.search(error.message):
            raise TooMuchGas(enough) from None
        raise
    while enough - too_little > _GAS_RESOLUTION:
        gas = (too_little + enough) // 2
        try:
            await in_next_block(rpc, "eth_call", {**request, "gas": hex(gas)})
            enough = gas
        except (RpcError, Reverted):
            too_little = gas
    return enough


async def suggested_tip(rpc: Rpc) -> int:
    try:
        return int(await rpc.call("eth_maxPriorityFeePerGas"), 16)
    except RpcError:
        price = int(await rpc.call("eth_gasPrice"), 16)
        return max(0, price - (await get_header(rpc)).base_fee)


async def nonce_of(rpc: Rpc, address: str, *, pending: bool = False) -> int:
    if pending:
        try:
            return int(await rpc.call("eth_getTransactionCount", address, "pending"), 16)
        except RpcError:
            pass  # Not every endpoint has a pending block.
    return int(await rpc.call("eth_getTransactionCount", address, "latest"), 16)


async def native_balance(rpc: Rpc, address: str) -> int:
    return int(await rpc.call("eth_getBalance", address, "latest"), 16)


async def find_receipt(rpc: Rpc, versions: Sequence[Version]) -> TxReceipt | None:
    """Return the receipt of whichever version was mined. None only if every lookup said so."""
    failure: RpcError | None = None
    for version in reversed(versions):
        try:
            fields = await rpc.call("eth_getTransactionReceipt", version.tx_hash)
        except RpcError as error:
            failure = error
            continue
        # Some endpoints give a receipt with no block, or a zero hash, ahead of the block.
        if fields and int(fields.get("blockHash") or "0", 16):
            return _receipt(version.tx_hash, fields)
    if failure is not None:
        raise failure
    return None


async def receipt_in_block(rpc: Rpc, tx_hash: str, block: BlockRef) -> TxReceipt | None:
    """Return a receipt from its block, for an endpoint with no hash index that far back."""
    try:
        receipts = await rpc.call("eth_getBlockReceipts", block.hash)
    except RpcError:
        return None
    ours = (fields for fields in receipts or () if fields["transactionHash"] == tx_hash)
    return next((_receipt(tx_hash, fields) for fields in ours), None)


def _receipt(tx_hash: str, fields: Mapping[str, Any]) -> TxReceipt:
    gas_used = int(fields["gasUsed"], 16)
    price, for_data = (int(fields.get(name) or "0", 16) for name in ("effectiveGasPrice", "l1Fee"))
    return TxReceipt(
        tx_hash=tx_hash,
        block=int(fields["blockNumber"], 16),
        block_hash=fields["blockHash"],
        gas_used=gas_used,
        success=int(fields["status"], 16) == 1,
        logs=fields["logs"],
        contract_address=(fields.get("contractAddress") or "").lower() or None,
        fee=gas_used * price + for_data,
        gas_for_data=int(fields.get("gasUsedForL1") or "0", 16),
    )


def created_address(deployer: str, nonce: int) -> str:
    """Return the address of the contract that `deployer` creates with this nonce."""
    return to_hex(keccak(rlp.encode([from_hex(deployer), nonce]))[12:])
