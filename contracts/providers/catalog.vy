# pragma version 0.4.3
"""
@title Catalog
@notice What curation admits to the market: models, and measurements of provider code.
"""

from ..shared import curated
from ..shared import errors

uses: curated


event ModelRegistered:
    modelId: indexed(uint32)
    name: String[MAX_NAME_BYTES]


event ModelEnabledChanged:
    modelId: indexed(uint32)
    enabled: bool


event AllowlistEntrySet:
    key: indexed(bytes32)
    status: uint8
    entry: Bytes[MAX_ENTRY_BYTES]


MAX_NAME_BYTES: constant(uint256) = 1024
MAX_ENTRY_BYTES: constant(uint256) = 16384

nextModelId: public(uint32)
modelEnabled: public(HashMap[uint32, bool])
allowlistStatus: public(HashMap[bytes32, uint8])


@deploy
def __init__():
    self.nextModelId = 1


# Curation


@external
def registerModel(name: String[MAX_NAME_BYTES]) -> uint32:
    """
    @notice Add a model, enabled at once. Its name is only logged.
    @return The model's id, counting from 1.
    """
    curated.only_curation()

    model_id: uint32 = self.nextModelId
    self.nextModelId = model_id + 1
    self.modelEnabled[model_id] = True
    log ModelRegistered(modelId=model_id, name=name)
    return model_id


@external
def setModelEnabled(modelId: uint32, enabled: bool):
    """
    @notice Allow or stop new posts for a model. Jobs already posted are not affected.
    """
    curated.only_curation()
    errors.require(self.exists(modelId), errors.UNKNOWN_MODEL)

    self.modelEnabled[modelId] = enabled
    log ModelEnabledChanged(modelId=modelId, enabled=enabled)


@external
def setAllowlistEntry(key: bytes32, status: uint8, entry: Bytes[MAX_ENTRY_BYTES]):
    """
    @notice Publish a code measurement for clients to check. No contract reads it.
    @param status By convention 1 for active and 2 for revoked.
    @param entry Only logged.
    """
    curated.only_curation()

    self.allowlistStatus[key] = status
    log AllowlistEntrySet(key=key, status=status, entry=entry)


# Views


@external
@view
def modelExists(modelId: uint32) -> bool:
    return self.exists(modelId)


@internal
@view
def exists(model_id: uint32) -> bool:
    return model_id != 0 and model_id < self.nextModelId
