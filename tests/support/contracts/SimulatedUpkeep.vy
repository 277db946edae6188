# pragma version 0.4.3
"""
@title SimulatedUpkeep
@notice A Chainlink Automation contract whose check refuses any `tx.origin` but zero.
"""

needed: public(bool)
performed: public(uint256)
lastData: public(Bytes[4096])
lastCaller: public(address)


@external
def setNeeded(needed: bool):
    self.needed = needed


@external
def checkUpkeep(checkData: Bytes[4096]) -> (bool, Bytes[4096]):
    assert tx.origin == empty(address), "only simulated"
    return self.needed, checkData


@external
def performUpkeep(performData: Bytes[4096]):
    assert self.needed, "not needed"
    self.needed = False
    self.performed += 1
    self.lastData = performData
    self.lastCaller = msg.sender
