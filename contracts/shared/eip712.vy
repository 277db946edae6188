# pragma version 0.4.3
"""
@title EIP-712 domain
@notice The contract's signing domain. It follows the chain id, so a fork shares no signatures.
"""

DOMAIN_TYPEHASH: constant(bytes32) = keccak256(
    "EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"
)
EIP712_VERSION: public(constant(String[1])) = "2"

EIP712_NAME: public(immutable(String[32]))
FIRST_CHAIN_ID: immutable(uint256)
FIRST_SEPARATOR: immutable(bytes32)


@deploy
def __init__(name: String[32]):
    EIP712_NAME = name
    FIRST_CHAIN_ID = chain.id
    FIRST_SEPARATOR = self.derive_separator(keccak256(name))


@external
@view
def DOMAIN_SEPARATOR() -> bytes32:
    return self.separator()


@external
@view
def eip712Domain() -> (
    bytes1, String[32], String[1], uint256, address, bytes32, DynArray[uint256, 1]
):
    """
    @notice The domain as ERC-5267 describes it: name, version, chain id and contract.
    """
    return 0x0f, EIP712_NAME, EIP712_VERSION, chain.id, self, empty(bytes32), []


@internal
@view
def digest(struct_hash: bytes32) -> bytes32:
    """
    @return What is signed for the message with this hash.
    """
    return keccak256(concat(x"1901", self.separator(), struct_hash))


@internal
@view
def separator() -> bytes32:
    if chain.id == FIRST_CHAIN_ID:
        return FIRST_SEPARATOR
    return self.derive_separator(keccak256(EIP712_NAME))


@internal
@view
def derive_separator(name_hash: bytes32) -> bytes32:
    return keccak256(
        abi_encode(DOMAIN_TYPEHASH, name_hash, keccak256(EIP712_VERSION), chain.id, self)
    )
