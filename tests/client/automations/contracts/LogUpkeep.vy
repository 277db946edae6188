# pragma version 0.4.3
"""
@notice A Chainlink log upkeep that keeps the last transfer of at least the amount in `check_data`.
        It takes each log once, by its `txHash` and `index`.
"""


struct Log:
    index: uint256
    timestamp: uint256
    txHash: bytes32
    blockNumber: uint256
    blockHash: bytes32
    source: address
    topics: DynArray[bytes32, 4]
    data: Bytes[32]


only_simulated: immutable(bool)
last: public(Bytes[224])
done: HashMap[bytes32, bool]


@deploy
def __init__(cannot_execute: bool):
    only_simulated = cannot_execute


@external
@view
def checkLog(entry: Log, check_data: Bytes[32]) -> (bool, Bytes[224]):
    if only_simulated and tx.origin != empty(address):
        raw_revert(method_id("OnlySimulatedBackend()"))
    assert entry.topics[2] != empty(bytes32)
    amount: uint256 = convert(entry.data, uint256)
    name: Bytes[64] = abi_encode(entry.txHash, entry.index)
    facts: Bytes[160] = abi_encode(
        entry.timestamp, entry.blockNumber, entry.source, entry.topics[2], amount
    )
    is_new: bool = not self.done[keccak256(name)]
    return is_new and amount >= convert(check_data, uint256), concat(name, facts)


@external
def performUpkeep(seen: Bytes[224]):
    self.done[keccak256(slice(seen, 0, 64))] = True
    self.last = seen
