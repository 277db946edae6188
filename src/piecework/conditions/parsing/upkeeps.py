"""The calldata of the two checks that a Chainlink upkeep may have."""

from piecework.conditions import events
from piecework.conditions.job import Calldata, EventSpec
from piecework.conditions.language.operators import arithmetic
from piecework.conditions.language.signatures import WORD, parse_function
from piecework.conditions.language.types import number
from piecework.conditions.parsing.arguments import constant_word, hole
from piecework.conditions.parsing.event import log_word
from piecework.conditions.values import Type

_CHECK_UPKEEP = parse_function("checkUpkeep(bytes)")
_CHECK_LOG = parse_function(
    "checkLog((uint256 index, uint256 timestamp, bytes32 txHash, uint256 blockNumber,"
    " bytes32 blockHash, address source, bytes32[] topics, bytes data), bytes)"
)


def check_upkeep(check_data: Calldata) -> Calldata:
    return Calldata(_CHECK_UPKEEP.selector) + constant_word(WORD) + check_data


def check_log(event: EventSpec, check_data: Calldata) -> Calldata:
    """Return `checkLog` for the log being shown.

    The companion shows no hashes and no index in the block, so parts of the log's position stand
    in. They are as unique as the real values, and the index has the same order.
    """
    data = [abi for abi in event.declared.inputs.members if not abi.indexed]
    size, count = sum(abi.head_size for abi in data), event.declared.topic_count
    if any(abi.dynamic for abi in data):
        raise event.place.error("A log upkeep needs an event whose data has a fixed size.")
    if size > WORD * events.MAX_DATA_WORDS:
        raise event.place.error(
            f"The log's data is over the limit of {events.MAX_DATA_WORDS} words."
        )
    head = WORD * len(_CHECK_LOG.inputs.members[0].members)
    position, block = log_word(events.POSITION, Type.UINT), _shown(events.BLOCK)
    index = hole(arithmetic("%", position, number(2**64)))
    tx_hash = hole(arithmetic("//", position, number(2**32)))
    parts = [
        *(index, _shown(events.TIME), tx_hash, block, block),
        *map(constant_word, (int(event.address, 16), head, head + WORD * (1 + count), count)),
        Calldata(event.declared.topic),
        *(_shown(events.TOPICS + i) for i in range(1, count)),
        constant_word(size),
        *(_shown(events.DATA + i) for i in range(size // WORD)),
    ]
    log = sum(parts, Calldata())
    offsets = constant_word(2 * WORD) + constant_word(2 * WORD + len(log.template))
    return Calldata(_CHECK_LOG.selector) + offsets + log + check_data


def _shown(index: int) -> Calldata:
    return hole(log_word(index, Type.UINT))
