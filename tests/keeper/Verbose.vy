# pragma version 0.4.3
"""
@title Verbose
@notice An upkeep whose check is cheap through an account, and answers at great length otherwise.
"""


@external
@view
def checkUpkeep(checkData: Bytes[32]) -> (bool, Bytes[100_000]):
    if msg.sender != empty(address):
        return True, abi_encode(empty(uint256[32]))
    return True, abi_encode(empty(uint256[3_000]))
