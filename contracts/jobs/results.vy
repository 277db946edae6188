# pragma version 0.4.3
"""
@title Results
@notice Where a result's CID is kept. A batch's CIDs share a page. A lone one goes in slots,
        which for a digest or 59 bytes costs less than a page of its own.
@dev The pointer to a CID in slots is its form alone, since no page has the number zero.
"""

from . import cids
from . import pages
from . import types

WORDS: constant(uint256) = types.MAX_CID_BYTES // 32

slots: HashMap[bytes32, bytes32[WORDS]]


@internal
def keep_in_slots(job_id: bytes32, cid: Bytes[types.MAX_CID_BYTES]):
    """
    @param cid As `cids.shorten` left it.
    """
    padded: Bytes[types.MAX_CID_BYTES + 32] = concat(cid, empty(bytes32))
    for i: uint256 in range(unsafe_add(len(cid), 31) // 32, bound=WORDS):
        self.slots[job_id][i] = extract32(padded, unsafe_mul(32, i))


@internal
@view
def read(job_id: bytes32, pointer: uint256) -> Bytes[types.MAX_CID_BYTES]:
    """
    @return Nothing for a pointer of zero.
    """
    if pointer > pages.FORM_MASK:
        return pages.read_cid(pointer, 0)
    return cids.restore(pointer, abi_encode(self.slots[job_id]), 0)
