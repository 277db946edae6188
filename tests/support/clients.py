"""How real execution clients answer where they differ from anvil, with default settings.

`client_proxy.py` plays them. `@each_client` runs a test once for each, as its `proxy` fixture,
and `@through("bor", "erigon")` for some. Above each fact is its source: repository, then file.
"""

from dataclasses import dataclass, replace

import pytest

GWEI, ETHER = 10**9, 10**18


@dataclass(frozen=True)
class Client:
    version: str
    errors: dict
    """The code and the message of each error. A client that has none never gives it."""
    min_tip: int = 0
    suggested_tip: int | None = None
    """None leaves it to anvil."""
    tx_fee_cap: int | None = ETHER
    """The most that gas times fee cap may come to."""
    max_call_bytes: int | None = None
    max_log_blocks: int | None = None
    max_logs: int | None = None
    base_fee_in_priced_calls: bool = True
    """A call without fee fields sees a base fee of 0 on every client, though not on anvil."""
    checks_balance_in_priced_calls: bool = True
    block_overrides: bool = True
    pending_ahead: int = 0
    """Seconds from the latest block to `pending`, where that is not the next block's time."""
    has_pool: bool = True
    has_parent_chain: bool = False
    height_offset: int = 0
    """How far the RPC's heights are above `block.number`, which stays anvil's height.

    A test that sets it adds it to `deployed_block`, and to any height that it gets from anvil.
    """
    finalizes_head: bool = False


GETH = Client(
    "Geth/v1.16.0",
    {
        # ethereum/go-ethereum: core/txpool/errors.go, core/txpool/validation.go, core/error.go
        "known": (-32000, "already known"),
        "nonce_low": (-32000, "nonce too low: next nonce {next}, tx nonce {nonce}"),
        "replacement": (-32000, "replacement transaction underpriced"),
        "min_tip": (
            -32000,
            "transaction gas price below minimum: gas tip cap {tip}, minimum needed {min_tip}",
        ),
        "funds": (
            -32000,
            "insufficient funds for gas * price + value: balance {balance}, tx cost {cost}",
        ),
        "intrinsic_gas": (-32000, "intrinsic gas too low"),
        # internal/ethapi/api.go: checkTxFee, and applyMessage for the base fee of 0
        "tx_fee_cap": (
            -32000,
            "tx fee ({fee_ether:.2f} ether) exceeds the configured cap ({cap_ether:.2f} ether)",
        ),
        # internal/ethapi/errors.go. A revert without data is a plain error in older versions.
        "revert": (3, "execution reverted{reason}"),
        "empty_revert": (-32000, "execution reverted"),
        "out_of_gas": (-32000, "out of gas"),
        # eth/filters/api.go
        "logs_past_head": (-32602, "block range extends beyond current head block"),
    },
    min_tip=1,  # core/txpool/legacypool/legacypool.go: PriceLimit
)

RETH = Client(
    "reth/v1.9.0",
    {
        # paradigmxyz/reth: crates/rpc/rpc-eth-types/src/error/mod.rs
        "known": (-32000, "already known"),
        "nonce_low": (-32000, "nonce too low: next nonce {next}, tx nonce {nonce}"),
        "replacement": (-32000, "replacement transaction underpriced"),
        "min_tip": (
            -32003,
            "transaction priority fee below minimum required priority fee {min_tip}",
        ),
        "funds": (-32003, "insufficient funds for gas * price + value: have {balance} want {cost}"),
        "intrinsic_gas": (-32000, "intrinsic gas too low"),
        "tx_fee_cap": (-32000, "tx fee ({fee} wei) exceeds the configured cap ({cap} wei)"),
        "revert": (3, "execution reverted{reason}"),
        "empty_revert": (3, "execution reverted"),
        "out_of_gas": (-32003, "out of gas: gas required exceeds: {gas}"),
        # crates/rpc/rpc/src/eth/filter.rs
        "logs_past_head": (-32602, "block range extends beyond current head block"),
        "log_blocks": (-32602, "query exceeds max block range {limit}"),
        "logs": (-32602, "query exceeds max results {limit}, retry with the range {first}-{last}"),
    },
    # crates/rpc/rpc-server-types/src/constants.rs
    max_log_blocks=100_000,
    max_logs=20_000,
)

# paradigmxyz/reth: crates/optimism/evm/src/config.rs, build_pending_env. Its blocks take 2 s.
OP_RETH = replace(RETH, version="op-reth/v1.9.0", pending_ahead=12)

BOR = replace(
    GETH,
    version="bor/v2.2.0",
    # 0xPolygon/bor: internal/ethapi/api.go, and rpc.returndatalimit in its issue 1048
    errors=GETH.errors
    | {"call_bytes": (-32000, "call returned result of length {size} exceeding limit {limit}")},
    max_call_bytes=100_000,
    # params/protocol_params.go: BorDefaultTxPoolPriceLimit
    min_tip=25 * GWEI,
    suggested_tip=25 * GWEI,
)

ERIGON = Client(
    "erigon/3.2.0",
    GETH.errors
    | {
        # erigontech/erigon: txnprovider/txpool/txpoolcfg/txpoolcfg.go has the reasons, and
        # txpool_grpc_server.go the prefixes, which rpc/jsonrpc/send_transaction.go joins.
        "known": (-32000, "ALREADY_EXISTS: already known"),
        "nonce_low": (-32000, "INTERNAL_ERROR: nonce too low"),
        "replacement": (-32000, "INTERNAL_ERROR: could not replace existing tx"),
        "min_tip": (-32000, "FEE_TOO_LOW: underpriced"),
        "funds": (-32000, "INTERNAL_ERROR: insufficient funds"),
        "intrinsic_gas": (-32000, "INTERNAL_ERROR: IntrinsicGas"),
        # rpc/jsonrpc/eth_call.go
        "call_bytes": (
            -32000,
            "call returned result on length {size} exceeding --rpc.returndata.limit {limit}",
        ),
    },
    max_call_bytes=100_000,
)

NITRO = Client(
    "nitro/v3.7.0",
    {name: error for name, error in GETH.errors.items() if name != "logs_past_head"}
    | {
        # OffchainLabs/nitro: execution/gethexec/tx_pre_checker.go. The sequencer runs a
        # transaction at once or rejects it, and makes no block without one (sequencer.go).
        **dict.fromkeys(
            ("known", "replacement", "nonce_low"),
            (-32000, "nonce too low: address {sender}, tx: {nonce} state: {next}"),
        ),
        "nonce_high": (-32000, "nonce too high: address {sender}, tx: {nonce} state: {next}"),
        "base_fee": (
            -32000,
            "max fee per gas less than block base fee: address {sender}, "
            "maxFeePerGas: {max_fee} baseFee: {base_fee}",
        ),
        "funds": (
            -32000,
            "insufficient funds for gas * price + value: "
            "address {sender} have {balance} want {cost}",
        ),
    },
    suggested_tip=0,
    # execution/gethexec/sync_monitor.go: eth_syncing follows the messages that the node knows of,
    # and not the head's age, so it is false on an idle chain, as anvil's is.
    has_pool=False,
    # OffchainLabs/go-ethereum: internal/ethapi/api.go. `block.number` is the `l1BlockNumber` of
    # headers and receipts. The pending header is the latest, but a call in it has the wall's time.
    has_parent_chain=True,
)

# NomicFoundation/hardhat: as `hardhat node` 2.29.1 answered, mining on demand.
HARDHAT = Client(
    "HardhatNetwork/2.29.1/@nomicfoundation/edr/0.3.8",
    {
        "known": (-32000, "Known transaction: {hash}"),
        "nonce_low": (-32000, "Nonce too low. Expected nonce to be {next} but got {nonce}."),
        "nonce_high": (-32000, "Nonce too high. Expected nonce to be {next} but got {nonce}."),
        "replacement": (-32000, "Replacement transaction underpriced."),
        "base_fee": (
            -32000,
            "Transaction maxFeePerGas ({max_fee}) is too low for the next block, "
            "which has a baseFeePerGas of {base_fee}",
        ),
        "funds": (
            -32000,
            "Sender doesn't have enough funds to send tx. "
            "The max upfront cost is: {cost} and the sender's balance is: {balance}.",
        ),
        "intrinsic_gas": (-32000, "Transaction requires at least 21000 gas but got {gas}"),
        "revert": (-32603, "Error: VM Exception while processing transaction: reverted{reason}"),
        "empty_revert": (-32603, "Error: Transaction reverted without a reason string"),
        "out_of_gas": (-32000, "Transaction ran out of gas"),
    },
    tx_fee_cap=None,
    base_fee_in_priced_calls=False,
    checks_balance_in_priced_calls=False,
    block_overrides=False,
    finalizes_head=True,
)

CLIENTS = {
    "geth": GETH,
    "reth": RETH,
    "op-reth": OP_RETH,
    "bor": BOR,
    "erigon": ERIGON,
    "nitro": NITRO,
    "hardhat": HARDHAT,
}


def through(*names):
    """Run a test once for each of these clients, which its `proxy` fixture plays."""
    return pytest.mark.parametrize("proxy", names, indirect=True)


each_client = through(*CLIENTS)
