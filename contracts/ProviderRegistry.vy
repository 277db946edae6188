# pragma version 0.4.3
# pragma evm-version cancun
"""
@title ProviderRegistry
@license MIT
@notice Who may claim jobs, for which models, and how many at once. It holds no money.
"""

from .providers import IProviderRegistry
from .providers import catalog
from .providers import records
from .shared import curated
from .shared import ecdsa
from .shared import eip712
from .shared import errors

implements: IProviderRegistry

initializes: curated
initializes: eip712
initializes: records
initializes: catalog[curated := curated]

exports: (catalog.__interface__, curated.__interface__, eip712.__interface__)


event ProviderRegistered:
    providerId: indexed(uint32)
    operator: address


event OperatorChanged:
    providerId: indexed(uint32)
    operator: address


event ListedChanged:
    providerId: indexed(uint32)
    listed: bool


event CapacityChanged:
    providerId: indexed(uint32)
    ceiling: uint32
    requested: uint32


event ReputationChanged:
    providerId: indexed(uint32)
    milli: uint16


event IdentityUpdated:
    providerId: indexed(uint32)
    boxKey: bytes32
    evidence: Bytes[MAX_EVIDENCE_BYTES]


event AllowedModelsChanged:
    providerId: indexed(uint32)
    allowAll: bool
    modelIds: DynArray[uint32, MAX_ALLOWED_MODELS]


event JobRegistryAuthorized:
    registry: indexed(address)
    authorized: bool


REQUEST_CAPACITY_TYPEHASH: public(constant(bytes32)) = keccak256(
    "RequestCapacity(uint32 n,uint64 issuedAt)"
)
SET_IDENTITY_TYPEHASH: public(constant(bytes32)) = keccak256(
    "SetIdentity(bytes32 boxKey,bytes evidence,uint64 issuedAt)"
)

MAX_SECONDS_AHEAD: constant(uint256) = 3600
MAX_EVIDENCE_BYTES: constant(uint256) = 32768
MAX_ALLOWED_MODELS: constant(uint256) = 512

nextProviderId: public(uint32)
idOf: public(HashMap[address, uint32])
isJobRegistry: public(HashMap[address, bool])
lastCapacityAt: public(HashMap[uint32, uint64])
lastIdentityAt: public(HashMap[uint32, uint64])
box_keys: HashMap[uint32, bytes32]

# A provider's set of models is replaced by starting a new edition, so nothing has to be erased.
model_set_edition: HashMap[uint32, uint256]
model_sets: HashMap[uint32, HashMap[uint256, HashMap[uint32, bool]]]


@deploy
def __init__(curation: address):
    curated.__init__(curation)
    eip712.__init__("VORQ Providers")
    catalog.__init__()
    self.nextProviderId = 1


# Anyone, with an operator's signature


@external
def requestCapacity(n: uint32, issuedAt: uint64, sig: Bytes[ecdsa.MAX_BYTES]):
    """
    @notice Ask to hold up to `n` jobs at once. Ceiling and reputation limit what is granted.
    """
    provider_id: uint32 = self.signing_provider(
        keccak256(abi_encode(REQUEST_CAPACITY_TYPEHASH, n, issuedAt)), sig
    )
    self.require_newer(issuedAt, self.lastCapacityAt[provider_id])

    self.lastCapacityAt[provider_id] = issuedAt
    record: records.Record = records.load(provider_id)
    record.requested = n
    records.store(provider_id, record)
    log CapacityChanged(providerId=provider_id, ceiling=record.ceiling, requested=n)


@external
def setIdentity(
    boxKey: bytes32,
    evidence: Bytes[MAX_EVIDENCE_BYTES],
    issuedAt: uint64,
    sig: Bytes[ecdsa.MAX_BYTES],
):
    """
    @notice Publish the key that clients seal payloads to.
    @param evidence Only logged, never verified.
    """
    provider_id: uint32 = self.signing_provider(
        keccak256(abi_encode(SET_IDENTITY_TYPEHASH, boxKey, keccak256(evidence), issuedAt)), sig
    )
    self.require_newer(issuedAt, self.lastIdentityAt[provider_id])

    self.lastIdentityAt[provider_id] = issuedAt
    self.box_keys[provider_id] = boxKey
    log IdentityUpdated(providerId=provider_id, boxKey=boxKey, evidence=evidence)


# Curation


@external
def register(operator: address, ceiling: uint32, listed: bool, reputation: uint16) -> uint32:
    """
    @notice Add a provider, which may serve every model and has requested no capacity yet.
    @return The provider's id, counting from 1.
    """
    curated.only_curation()

    provider_id: uint32 = self.nextProviderId
    self.nextProviderId = provider_id + 1
    self.bind(operator, provider_id)
    milli: uint16 = records.clamp_reputation(convert(reputation, int256))
    records.store(
        provider_id,
        records.Record(
            operator=operator,
            ceiling=ceiling,
            requested=0,
            reputation=milli,
            listed=listed,
            all_models=True,
        ),
    )
    log ProviderRegistered(providerId=provider_id, operator=operator)
    log ListedChanged(providerId=provider_id, listed=listed)
    log CapacityChanged(providerId=provider_id, ceiling=ceiling, requested=0)
    log ReputationChanged(providerId=provider_id, milli=milli)
    return provider_id


@external
def setOperator(providerId: uint32, operator: address):
    """
    @notice Replace a provider's key. The new key ends, and is paid for, the old one's jobs.
    """
    curated.only_curation()
    record: records.Record = records.load(providerId)

    self.bind(operator, providerId)
    self.idOf[record.operator] = 0
    record.operator = operator
    records.store(providerId, record)
    log OperatorChanged(providerId=providerId, operator=operator)


@external
def setListed(providerId: uint32, listed: bool):
    """
    @notice Allow or stop a provider's new claims.
    """
    curated.only_curation()
    record: records.Record = records.load(providerId)

    record.listed = listed
    records.store(providerId, record)
    log ListedChanged(providerId=providerId, listed=listed)


@external
def setCapacityCeiling(providerId: uint32, ceiling: uint32):
    """
    @notice Limit the capacity that a provider can be granted. Zero stops its new claims.
    """
    curated.only_curation()
    record: records.Record = records.load(providerId)

    record.ceiling = ceiling
    records.store(providerId, record)
    log CapacityChanged(providerId=providerId, ceiling=ceiling, requested=record.requested)


@external
def setReputation(providerId: uint32, milli: uint16):
    """
    @notice Set a provider's reputation, clamped to 100..1000.
    """
    curated.only_curation()

    self.set_reputation(providerId, records.load(providerId), convert(milli, int256))


@external
def setAllowedModels(
    providerId: uint32, modelIds: DynArray[uint32, MAX_ALLOWED_MODELS], allowAll: bool
):
    """
    @notice Replace the whole set of models that a provider may claim. The ids need not exist yet.
    """
    curated.only_curation()
    record: records.Record = records.load(providerId)

    record.all_models = allowAll
    records.store(providerId, record)
    edition: uint256 = self.model_set_edition[providerId] + 1
    self.model_set_edition[providerId] = edition
    for model_id: uint32 in modelIds:
        self.model_sets[providerId][edition][model_id] = True
    log AllowedModelsChanged(providerId=providerId, allowAll=allowAll, modelIds=modelIds)


@external
def setJobRegistry(registry: address, authorized: bool):
    """
    @notice Let a job registry take claims and change reputations, or stop it. There may be many.
    """
    curated.only_curation()

    self.isJobRegistry[registry] = authorized
    log JobRegistryAuthorized(registry=registry, authorized=authorized)


# Authorised job registries


@external
def applyReputationDelta(providerId: uint32, delta: int16):
    """
    @notice Move a provider's reputation, within 100..1000.
    """
    errors.require(self.isJobRegistry[msg.sender], errors.NOT_JOB_REGISTRY)
    record: records.Record = records.load(providerId)

    self.set_reputation(
        providerId, record, convert(record.reputation, int256) + convert(delta, int256)
    )


# Views


@external
@view
def standingOf(
    operator: address, modelId: uint32, jobRegistry: address
) -> IProviderRegistry.Standing:
    """
    @notice All that a claim depends on, in one call. All zero if `operator` is no provider's key.
    """
    provider_id: uint32 = self.idOf[operator]
    if provider_id == 0:
        return empty(IProviderRegistry.Standing)
    record: records.Record = records.load(provider_id)
    return IProviderRegistry.Standing(
        providerId=provider_id,
        listed=record.listed,
        modelAllowed=record.all_models or self.in_model_set(provider_id, modelId),
        effectiveCap=records.effective_cap(record),
        registryAuthorized=self.isJobRegistry[jobRegistry],
    )


@external
@view
def operatorOf(providerId: uint32) -> address:
    return records.load(providerId).operator


@external
@view
def isListed(providerId: uint32) -> bool:
    return records.load(providerId).listed


@external
@view
def reputationOf(providerId: uint32) -> uint16:
    return records.load(providerId).reputation


@external
@view
def effectiveCap(providerId: uint32) -> uint32:
    return records.effective_cap(records.load(providerId))


@external
@view
def boxKeyOf(providerId: uint32) -> bytes32:
    records.require_known(providerId)
    return self.box_keys[providerId]


@external
@view
def modelAllowed(providerId: uint32, modelId: uint32) -> bool:
    return records.load(providerId).all_models or self.in_model_set(providerId, modelId)


# Internals


@internal
@view
def signing_provider(struct_hash: bytes32, sig: Bytes[ecdsa.MAX_BYTES]) -> uint32:
    provider_id: uint32 = self.idOf[ecdsa.recover(eip712.digest(struct_hash), ecdsa.parse(sig))]
    errors.require(provider_id != 0, errors.NOT_A_PROVIDER)
    return provider_id


@internal
@view
def require_newer(issued_at: uint64, last: uint64):
    # The upper bound keeps one message from a wrong clock from locking the provider out for good.
    errors.require(
        issued_at > last and convert(issued_at, uint256) <= block.timestamp + MAX_SECONDS_AHEAD,
        errors.STALE_OP,
    )


@internal
@view
def in_model_set(provider_id: uint32, model_id: uint32) -> bool:
    return self.model_sets[provider_id][self.model_set_edition[provider_id]][model_id]


@internal
def bind(operator: address, provider_id: uint32):
    # A bad signature recovers to the zero address, which must therefore never be a provider.
    errors.require(operator != empty(address), errors.ZERO_OPERATOR)
    errors.require(self.idOf[operator] == 0, errors.DUPLICATE_OPERATOR)
    self.idOf[operator] = provider_id


@internal
def set_reputation(provider_id: uint32, record: records.Record, milli: int256):
    record.reputation = records.clamp_reputation(milli)
    records.store(provider_id, record)
    log ReputationChanged(providerId=provider_id, milli=record.reputation)
