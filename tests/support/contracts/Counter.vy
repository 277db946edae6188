# pragma version 0.4.3
"""
@title Counter
@notice A target that counts its calls, remembers who made the last, and can be told to refuse.
"""

count: public(uint256)
lastCaller: public(address)
lastData: public(Bytes[4096])
broken: public(bool)


@external
def increment() -> uint256:
    return self.advance(1)


@external
@payable
def add(amount: uint256) -> uint256:
    return self.advance(amount)


@external
def setBroken(broken: bool):
    self.broken = broken


@external
def fail():
    raise "always fails"


@external
def record(data: Bytes[4096]):
    self.lastData = data


@internal
def advance(amount: uint256) -> uint256:
    assert not self.broken, "broken"
    self.count += amount
    self.lastCaller = msg.sender
    return self.count
