"""EIP-712, written apart from the package's own, and checked against eth-account's."""

import re

import boa
import coincurve
import eth_abi
from eth_utils import keccak

CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141

ORDER_FIELDS = (
    "bytes32 c,uint32 modelId,uint32 slaSecs,uint128 rateIn,uint128 rateOut,"
    "uint32 unitsIn,uint32 unitsOut,uint32 designated,uint64 expiresAt"
)
PAYMENT_FIELDS = (
    "address from,address to,uint256 value,uint256 validAfter,uint256 validBefore,bytes32 nonce"
)
FIELDS = {
    "EIP712Domain": "string name,string version,uint256 chainId,address verifyingContract",
    "Order": ORDER_FIELDS,
    "LocatedOrder": ORDER_FIELDS + ",bytes taskCid",
    "PrepaidOrder": ORDER_FIELDS + ",bytes taskCid,uint256 escrow",
    "Claim": "bytes32 jobId,uint64 issuedAt",
    "Settle": "bytes32 jobId,uint32 completionTok,uint64 issuedAt",
    "LocatedSettle": "bytes32 jobId,uint32 completionTok,bytes resultCid,uint64 issuedAt",
    "Fail": "bytes32 jobId,uint64 issuedAt",
    "Cancel": "bytes32 jobId,uint64 issuedAt",
    "Withdrawal": "address owner,address to,uint256 amount,uint256 nonce,uint64 deadline",
    "RequestCapacity": "uint32 n,uint64 issuedAt",
    "SetIdentity": "bytes32 boxKey,bytes evidence,uint64 issuedAt",
    "Ask": "uint32 modelId,uint32 sla,uint128 rateIn,uint128 rateOut",
    "AskSnapshot": "uint32 providerId,uint64 signedAt,Ask[] quotes",
    "ReceiveWithAuthorization": PAYMENT_FIELDS,
    "TransferWithAuthorization": PAYMENT_FIELDS,
    "CancelAuthorization": "address authorizer,bytes32 nonce",
}


def type_string(kind):
    nested = re.findall(r"(\w+)\[\]", FIELDS[kind])
    return "".join(f"{name}({FIELDS[name]})" for name in [kind, *nested])


def hash_struct(kind, values):
    words = [keccak(text=type_string(kind))]
    for field, value in zip(FIELDS[kind].split(","), values, strict=True):
        abi_type = field.split()[0]
        if abi_type.endswith("[]"):
            words.append(keccak(b"".join(hash_struct(abi_type[:-2], item) for item in value)))
        elif abi_type in ("bytes", "string"):
            words.append(keccak(value.encode() if abi_type == "string" else value))
        else:
            words.append(eth_abi.encode([abi_type], [value]))
    return keccak(b"".join(words))


def separator(name, address):
    return hash_struct("EIP712Domain", (name, "2", boa.env.evm.patch.chain_id, address))


class Key:
    def __init__(self, label):
        self.secret = keccak(text=label)
        self._key = coincurve.PrivateKey(self.secret)
        self.address = "0x" + keccak(self._key.public_key.format(False)[1:])[12:].hex()

    def sign(self, domain, kind, *values):
        """`domain` is a name and a contract's address."""
        digest = keccak(b"\x19\x01" + separator(*domain) + hash_struct(kind, values))
        raw = self._key.sign_recoverable(digest, hasher=None)
        return raw[:64] + bytes([raw[64] + 27])


def split(sig):
    return sig[64], sig[:32], sig[32:64]


def high_s(sig):
    """The other signature that the precompile accepts for the same message and key."""
    s = CURVE_ORDER - int.from_bytes(sig[32:64])
    return sig[:32] + s.to_bytes(32) + bytes([55 - sig[64]])


SPOILERS = {
    "empty": lambda sig: b"",
    "64 bytes": lambda sig: sig[:64],
    "66 bytes": lambda sig: sig + b"\0",
    "130 bytes": lambda sig: sig * 2,
    "zeros": lambda sig: bytes(65),
    "v of 0 or 1": lambda sig: sig[:64] + bytes([sig[64] - 27]),
    "high s": high_s,
}
