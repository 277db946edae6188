# pragma version 0.4.3
"""
@title Funder
@notice A target whose work varies: it serves whoever is waiting, and succeeds if nobody is.
"""

waiting: public(uint256)
served: public(uint256)
grants: HashMap[uint256, bool]


@external
def setWaiting(count: uint256):
    self.waiting = count


@external
def serve():
    for i: uint256 in range(self.waiting, bound=100):
        self.grants[self.served] = True
        self.served += 1
        self.waiting -= 1


@external
def restricted():
    raw_revert(
        abi_encode(
            msg.sender,
            keccak256("OPERATOR"),
            method_id=method_id("AccessControlUnauthorizedAccount(address,bytes32)"),
        )
    )
