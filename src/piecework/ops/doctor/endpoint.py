"""Checks that an RPC endpoint, and the chain behind it, can do what piecework needs."""

import re
import secrets
import time

from piecework.chain.abi.calls import Call
from piecework.chain.errors import ChainUnreachable, RateLimited, Reverted, RpcError
from piecework.chain.rpc.blocks import find_header, get_header
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.idle import is_idle
from piecework.chain.rpc.simulation import in_next_block
from piecework.chain.tx.policy import GWEI, MAX_TRANSACTION_GAS, Policy
from piecework.chain.tx.transactions import created_address, suggested_tip
from piecework.keys.accounts import DEVELOPMENT_CHAIN_ID
from piecework.ops.doctor.findings import (
    Finding,
    Findings,
    fault,
    faults_in,
    ok,
    run_check,
    warning,
)
from piecework.protocol.ids import ZERO_ADDRESS, from_hex, to_hex

OLDEST_HEAD_SECS = 120
FURTHEST_AHEAD_SECS = 30
_LOG_RANGES = (10_000, 1_000, 100, 10, 1)
_FEW_BLOCKS = 100
_METHOD_NOT_FOUND = -32601
_NOT_SERVED = re.compile(
    r"method.*(not (found|supported|allowed|available|whitelisted)|does not exist|disabled)"
    r"|(unsupported|unknown) method",
    re.I,
)

# Creation code that returns 42, its own address and that of a contract which it creates.
_CANCUN_PROBE = bytes.fromhex(
    "602a5f5d"  # tstore(0, 42)
    "5f5c5f52"  # mstore(0, tload(0))
    "60205f60205e"  # mcopy(32, 0, 32)
    "30604052"  # mstore(64, address())
    "5f5f5ff0606052"  # mstore(96, create(0, 0, 0))
    "60606020f3"  # return(32, 96)
)
_GAS_PROBE = bytes.fromhex("5a5f5260205ff3")  # mstore(0, gas()) return(0, 32)
_GAS_OF_A_PROBE = 1_000_000  # far more than a rollup charges for so few bytes
_REVERT_PROBE = bytes.fromhex("602a60005260206000fd")  # mstore(0, 42) revert(0, 32)


async def check_endpoints(
    urls: str, chain_id: int, policy: Policy, name: str = "endpoint"
) -> list[Finding]:
    """Check each endpoint alone, since failover would hide a broken spare."""
    findings, each = [], urls.split()
    for number, url in enumerate(each, 1):
        async with Rpc(url) as rpc:
            label = f"{name} {number}" if len(each) > 1 else name
            findings += await run_check(label, _check_endpoint(rpc, chain_id, policy))
            if len(each) > 1 and not faults_in(f for f in findings if f.check == label):
                findings += faults_in(await run_check(label, check_clock(rpc, chain_id)))
    return findings


async def _check_endpoint(rpc: Rpc, chain_id: int, policy: Policy) -> Findings:
    if (served := int(await rpc.call("eth_chainId"), 16)) != chain_id:
        yield fault(f"It serves chain {served}, not {chain_id}. Use an endpoint for {chain_id}.")
        return
    head = await rpc.call("eth_getBlockByNumber", "latest", False)
    yield ok(f"It serves chain {chain_id}, at block {int(head['number'], 16):,}.")
    if head.get("baseFeePerGas") is None:
        yield fault("Blocks have no base fee. piecework needs a chain with EIP-1559.")
    elif (base_fee := int(head["baseFeePerGas"], 16)) > policy.max_fee_per_gas:
        yield fault(
            f"The base fee is {base_fee / GWEI:,g} gwei, over the cap of "
            f"{policy.max_fee_per_gas / GWEI:,g}, so nothing would be mined. Wait, or raise "
            "PIECEWORK_MAX_FEE_PER_GAS."
        )
    for part in (_check_evm(rpc), _check_methods(rpc), _check_logs(rpc, int(head["number"], 16))):
        async for finding in part:
            yield finding


async def check_clock(rpc: Rpc, chain_id: int) -> Findings:
    head = await get_header(rpc)
    age = int(time.time()) - head.timestamp
    if chain_id == DEVELOPMENT_CHAIN_ID:
        yield ok("The development chain keeps its own time.")
    elif age > OLDEST_HEAD_SECS and not await is_idle(rpc, head):
        yield fault(
            f"The newest block is {age:,} s old by this machine's clock. If the clock is right, "
            "the endpoint is behind or the chain has stopped: use another endpoint."
        )
    elif -age > FURTHEST_AHEAD_SECS:
        yield fault(f"This machine's clock is {-age:,} s behind the chain's. Set it, with NTP.")
    else:
        yield ok(f"The newest block is {max(age, 0)} s old by this machine's clock.")


async def _check_evm(rpc: Rpc) -> Findings:
    caller = to_hex(secrets.token_bytes(20))
    try:
        result = from_hex(
            await rpc.call("eth_call", Call(None, _CANCUN_PROBE).as_request(caller), "latest")
        )
    except (RpcError, Reverted) as error:
        yield fault(
            f"PUSH0, TSTORE and MCOPY do not run ({error.message}). piecework needs a chain at "
            "Cancun or later, and an endpoint that runs creation code in eth_call."
        )
        return
    parent, child = to_hex(result[44:64]), to_hex(result[76:96])
    if int.from_bytes(result[:32]) != 42 or child != created_address(parent, 1):
        yield fault("Cancun's opcodes or CREATE do not work as on Ethereum. Use another chain.")
    else:
        yield ok("Cancun's opcodes and CREATE work as on Ethereum.")

    reason = b""
    try:
        await in_next_block(rpc, "eth_call", Call(None, _REVERT_PROBE).as_request(caller))
    except Reverted as error:
        reason = error.data
    except RpcError:
        pass
    if int.from_bytes(reason) != 42:
        yield fault("It withholds why a call reverts, which piecework reads. Use another endpoint.")

    request = Call(None, _GAS_PROBE).as_request(caller) | {"gas": hex(MAX_TRANSACTION_GAS)}
    try:
        gas_left = int(await rpc.call("eth_call", request, "latest"), 16)
    except (RpcError, Reverted):
        gas_left = 0
    if gas_left < MAX_TRANSACTION_GAS - _GAS_OF_A_PROBE:
        yield warning(
            f"It gives eth_call less than the {MAX_TRANSACTION_GAS:,} gas that a keeper and the "
            "largest batches need. Raise its gas cap, or use another endpoint."
        )


async def _check_methods(rpc: Rpc) -> Findings:
    empty_wallet = to_hex(secrets.token_bytes(20))
    requests: dict[str, tuple[object, ...]] = {
        "eth_blockNumber": (),
        "eth_getBalance": (empty_wallet, "latest"),
        "eth_getCode": (empty_wallet, "latest"),
        "eth_getTransactionCount": (empty_wallet, "latest"),
        "eth_getTransactionReceipt": (to_hex(secrets.token_bytes(32)),),
        "eth_estimateGas": (Call(ZERO_ADDRESS, b"").as_request(empty_wallet),),
    }
    missing = [
        method for method, params in requests.items() if await _error_of(rpc, method, params)
    ]
    # These bytes are no transaction, so every endpoint rejects them. The wording tells why.
    error = await _error_of(rpc, "eth_sendRawTransaction", ("0x02c0",))
    if isinstance(error, ChainUnreachable) or (
        isinstance(error, RpcError)
        and (error.code == _METHOD_NOT_FOUND or _NOT_SERVED.search(error.message))
    ):
        missing.append("eth_sendRawTransaction")
    try:
        await suggested_tip(rpc)
    except RpcError:
        missing.append("eth_maxPriorityFeePerGas or eth_gasPrice")
    if missing:
        yield fault(f"It does not serve {', '.join(missing)}. Allow that, or use another endpoint.")
    else:
        yield ok("It serves every method that is needed.")


async def _check_logs(rpc: Rpc, head: int) -> Findings:
    for width in _LOG_RANGES:
        first = max(0, head - width + 1)
        search = {"address": ZERO_ADDRESS, "fromBlock": hex(first), "toBlock": hex(head)}
        if await _error_of(rpc, "eth_getLogs", (search,)):
            continue
        if width < _FEW_BLOCKS:
            yield warning(
                f"It searches logs only {width} blocks at a time, so catching up will be slow. "
                "Prefer an endpoint that allows more."
            )
        else:
            yield ok(f"It searches the logs of {head - first + 1:,} blocks at once.")
        return
    yield fault("It rejects eth_getLogs even for one block. Use another endpoint.")


async def genesis_of(rpc: Rpc) -> str | None:
    """Return the genesis hash, which tells apart two chains of one id, if it is served."""
    try:
        first = await find_header(rpc, 0)
    except RpcError:
        return None
    return first.hash if first else None


async def _error_of(
    rpc: Rpc, method: str, params: tuple[object, ...]
) -> RpcError | Reverted | ChainUnreachable | None:
    """Return a request's error, if any. Some gateways reject by HTTP status or time out."""
    try:
        await rpc.call(method, *params)
    except RateLimited:
        raise
    except (RpcError, Reverted, ChainUnreachable) as error:
        return error
    return None
