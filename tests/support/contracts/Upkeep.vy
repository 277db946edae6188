# pragma version 0.4.3
"""
@title Upkeep
@notice A Chainlink Automation contract whose check writes state and answers with its own argument.
"""

needed: public(bool)
checks: public(uint256)
performed: public(uint256)
lastData: public(Bytes[4096])
lastCaller: public(address)


@external
def setNeeded(needed: bool):
    self.needed = needed


@external
def checkUpkeep(checkData: Bytes[4096]) -> (bool, Bytes[4096]):
    self.checks += 1
    return self.needed, checkData


@external
def performUpkeep(performData: Bytes[4096]):
    assert self.needed, "not needed"
    self.needed = False
    self.performed += 1
    self.lastData = performData
    self.lastCaller = msg.sender
