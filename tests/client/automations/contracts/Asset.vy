# pragma version 0.4.3
"""
@title An 18-place token that anyone may mint
@notice As USDT does, it refuses to change an allowance that is not zero to another that is not.
"""

decimals: public(constant(uint8)) = 18

balanceOf: public(HashMap[address, uint256])
allowance: public(HashMap[address, HashMap[address, uint256]])


@external
def mint(to: address, amount: uint256):
    self.balanceOf[to] += amount


@external
def approve(spender: address, amount: uint256) -> bool:
    assert amount == 0 or self.allowance[msg.sender][spender] == 0, "allowance is not zero"
    self.allowance[msg.sender][spender] = amount
    return True


@external
def transfer(to: address, amount: uint256) -> bool:
    self._move(msg.sender, to, amount)
    return True


@external
def transferFrom(source: address, to: address, amount: uint256) -> bool:
    self.allowance[source][msg.sender] -= amount
    self._move(source, to, amount)
    return True


@internal
def _move(source: address, to: address, amount: uint256):
    assert self.balanceOf[source] >= amount, "balance too low"
    self.balanceOf[source] -= amount
    self.balanceOf[to] += amount
