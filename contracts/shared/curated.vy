# pragma version 0.4.3
"""
@title Curation
@notice The one privileged role. It changes hands in two steps, so a wrong address loses nothing.
"""

from . import errors


event CurationOffered:
    to: address


event CurationChanged:
    curation: address


curation: public(address)
pendingCuration: public(address)


@deploy
def __init__(curation: address):
    errors.require(curation != empty(address), errors.ZERO_CURATION)
    self.curation = curation
    log CurationChanged(curation=curation)


@external
def transferCuration(to: address):
    """
    @notice Offer the role to `to`. The zero address withdraws the offer.
    """
    self.only_curation()

    self.pendingCuration = to
    log CurationOffered(to=to)


@external
def acceptCuration():
    """
    @notice Take the role that was offered to the caller.
    """
    errors.require(msg.sender == self.pendingCuration, errors.NOT_PENDING_CURATION)

    self.curation = msg.sender
    self.pendingCuration = empty(address)
    log CurationChanged(curation=msg.sender)


@internal
@view
def only_curation():
    errors.require(msg.sender == self.curation, errors.NOT_CURATION)
