"""Single questions about a transaction, and signing one. Nothing here keeps state."""

import re
from collections.abc import Sequence

import rlp

from piecework.chain.blocks import find_header, get_header
from piecework.chain.contracts import Call, in_next_block
from piecework.chain.journal import Receipt, Record, Version
from piecework.chain.policy import MAX_TRANSACTION_GAS, Fees
from piecework.chain.rpc import ChainError, Reverted, Rpc, RpcError
from piecework.protocol.ids import from_hex, keccak, to_hex
from piecework.protocol.keys import Wallet

_OUT_OF_GAS = re.compile(r"out ?of ?gas|gas required exceeds|exceeds block gas limit", re.I)
_EIP_1559 = b"\x02"
_GAS_RESOLUTION = 20_000
_BLOCKS_SEARCHED = 16


class TooMuchGas(ChainError):
    """The call does not fit one transaction. Nothing was signed."""

    def __init__(self, ceiling: int) -> None:
        super().__init__(
            f"The call needs more than the {ceiling:,} gas that one transaction may use: split it."
        )


def sign(wallet: Wallet, record: Record, fees: Fees) -> tuple[str, str]:
    """The hash and the raw form of an EIP-1559 transaction. Tests hold it to eth-account's."""
    prices = [record.chain_id, record.nonce, fees.tip, fees.max_fee, record.gas]
    fields = [*prices, from_hex(record.to or ""), record.value, record.data, []]
    signature = wallet.sign(keccak(_EIP_1559 + rlp.encode(fields)))
    r, s, parity = (
        int.from_bytes(signature[:32]),
        int.from_bytes(signature[32:64]),
        signature[64] - 27,
    )
    raw = _EIP_1559 + rlp.encode([*fields, parity, r, s])
    return to_hex(keccak(raw)), to_hex(raw)


async def estimate_gas(rpc: Rpc, call: Call, sender: str) -> int:
    """The gas that `call` needs in the next block. Raises Reverted or TooMuchGas."""
    request = call.as_request(sender)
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


async def find_receipt(rpc: Rpc, versions: Sequence[Version]) -> Receipt | None:
    """The receipt of whichever version was mined. None only if every lookup said so."""
    failure: RpcError | None = None
    for version in reversed(versions):
        try:
            fields = await rpc.call("eth_getTransactionReceipt", version.tx_hash)
        except RpcError as error:
            failure = error
            continue
        # Some endpoints give a receipt with no block, or a zero hash, ahead of the block.
        if fields and int(fields.get("blockHash") or "0", 16):
            return Receipt(
                tx_hash=version.tx_hash,
                block=int(fields["blockNumber"], 16),
                block_hash=fields["blockHash"],
                gas_used=int(fields["gasUsed"], 16),
                success=int(fields["status"], 16) == 1,
                logs=fields["logs"],
                contract_address=(fields.get("contractAddress") or "").lower() or None,
            )
    if failure is not None:
        raise failure
    return None


async def find_user_of_nonce(rpc: Rpc, sender: str, nonce: int, top: int) -> tuple[str, int] | None:
    """The hash and block of what used `nonce`, if that is in the few blocks that end at `top`."""
    for number in range(top, max(-1, top - _BLOCKS_SEARCHED), -1):
        block = await rpc.call("eth_getBlockByNumber", hex(number), True)
        for transaction in block["transactions"] if block else ():
            if transaction["from"].lower() == sender and int(transaction["nonce"], 16) == nonce:
                return transaction["hash"], number
    return None


async def final_height(rpc: Rpc, head: int, depth: int) -> int:
    try:
        finalized = await find_header(rpc, "finalized")
    except RpcError:
        finalized = None
    return head - depth if finalized is None else finalized.number
