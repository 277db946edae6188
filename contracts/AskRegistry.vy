# pragma version 0.4.3
# pragma evm-version cancun
"""
@title AskRegistry
@license MIT
@notice The providers' price list. No contract reads it: a price reaches a job only through
        the client's order.
"""

from .providers import IProviderRegistry
from .shared import ecdsa
from .shared import eip712
from .shared import errors

initializes: eip712

exports: eip712.__interface__


struct Ask:
    modelId: uint32
    sla: uint32
    rateIn: uint128
    rateOut: uint128


struct AskSnapshot:
    providerId: uint32
    signedAt: uint64
    quotes: DynArray[Ask, QUOTES_BOUND]


event AsksPublished:
    providerId: indexed(uint32)
    signedAt: uint64
    quotes: DynArray[Ask, QUOTES_BOUND]


ASK_TYPEHASH: public(constant(bytes32)) = keccak256(
    "Ask(uint32 modelId,uint32 sla,uint128 rateIn,uint128 rateOut)"
)
SNAPSHOT_TYPEHASH: public(constant(bytes32)) = keccak256(
    "AskSnapshot(uint32 providerId,uint64 signedAt,Ask[] quotes)Ask(uint32 modelId,uint32 sla,uint128 rateIn,uint128 rateOut)"
)

MAX_QUOTES: public(constant(uint256)) = 64
# Above MAX_QUOTES, so that an oversized snapshot is skipped and is no decoding failure.
QUOTES_BOUND: constant(uint256) = 128
# Every call pays for the memory of MAX_SNAPSHOTS * QUOTES_BOUND quotes, whatever it carries.
MAX_SNAPSHOTS: constant(uint256) = 8
MAX_SECONDS_AHEAD: constant(uint256) = 3600

registry: public(immutable(IProviderRegistry))

lastSignedAt: public(HashMap[uint32, uint64])
# provider => model => SLA => rateIn in the high half, rateOut in the low half
rates: HashMap[uint32, HashMap[uint32, HashMap[uint32, uint256]]]


@deploy
def __init__(providerRegistry: IProviderRegistry):
    eip712.__init__("VORQ Asks")
    registry = providerRegistry


@external
def setAsks(
    snapshots: DynArray[AskSnapshot, MAX_SNAPSHOTS],
    sigs: DynArray[Bytes[ecdsa.MAX_BYTES], MAX_SNAPSHOTS],
):
    """
    @notice Publish signed prices. A snapshot overwrites only the (model, SLA) pairs that it lists,
            and two zero rates withdraw a quote.
    @dev An oversized, badly dated or wrongly signed snapshot is skipped without a log.
    """
    errors.require(len(snapshots) == len(sigs), errors.LENGTH_MISMATCH)

    for i: uint256 in range(len(snapshots), bound=MAX_SNAPSHOTS):
        self.publish(snapshots[i], ecdsa.parse(sigs[i]))


@external
@view
def getQuote(providerId: uint32, modelId: uint32, sla: uint32) -> (uint128, uint128):
    """
    @return rateIn and rateOut, both zero if there is no quote.
    """
    word: uint256 = self.rates[providerId][modelId][sla]
    return convert(word >> 128, uint128), convert(word & (2**128 - 1), uint128)


@internal
def publish(snapshot: AskSnapshot, sig: ecdsa.Signature):
    provider_id: uint32 = snapshot.providerId
    if (
        provider_id == 0
        or len(snapshot.quotes) > MAX_QUOTES
        or snapshot.signedAt <= self.lastSignedAt[provider_id]
        or convert(snapshot.signedAt, uint256) > block.timestamp + MAX_SECONDS_AHEAD
    ):
        return

    hashes: Bytes[32 * MAX_QUOTES] = b""
    for ask: Ask in snapshot.quotes:
        hashes = convert(
            concat(hashes, keccak256(abi_encode(ASK_TYPEHASH, ask))), Bytes[32 * MAX_QUOTES]
        )
    struct_hash: bytes32 = keccak256(
        abi_encode(SNAPSHOT_TYPEHASH, provider_id, snapshot.signedAt, keccak256(hashes))
    )
    if staticcall registry.idOf(ecdsa.recover(eip712.digest(struct_hash), sig)) != provider_id:
        return

    self.lastSignedAt[provider_id] = snapshot.signedAt
    for ask: Ask in snapshot.quotes:
        word: uint256 = convert(ask.rateIn, uint256) << 128 | convert(ask.rateOut, uint256)
        self.rates[provider_id][ask.modelId][ask.sla] = word
    log AsksPublished(providerId=provider_id, signedAt=snapshot.signedAt, quotes=snapshot.quotes)
