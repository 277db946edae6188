"""The Merkle Patricia trie of a list, as a block commits to its receipts."""

from collections.abc import Sequence
from itertools import groupby
from os.path import commonprefix
from typing import TypeAlias

import rlp

from piecework.protocol.ids import keccak

_Item: TypeAlias = "bytes | list[_Item]"

_EXTENSION, _LEAF = 0, 2
_HASH_BYTES = 32


class ListTrie:
    """A trie keyed by the RLP of each index. No key starts another, so no branch has a value."""

    def __init__(self, values: Sequence[bytes]) -> None:
        self._values = {_key(index): value for index, value in enumerate(values)}
        # By the nibbles that lead to each. Those that lie inside their parents are left out.
        self._nodes: dict[str, bytes] = {}
        self.root = keccak(rlp.encode(self._node(sorted(self._values), 0)))

    def proof(self, index: int) -> list[bytes]:
        """Return the nodes from the root to that value. Raises IndexError."""
        if (key := _key(index)) not in self._values:
            raise IndexError(f"the trie has {len(self._values)} values, and none at {index}")
        return [node for end in range(len(key) + 1) if (node := self._nodes.get(key[:end]))]

    def _node(self, keys: list[str], depth: int) -> _Item:
        """Return the node for sorted keys that share their first `depth` nibbles."""
        if not keys:
            return b""
        path = commonprefix([keys[0], keys[-1]])[depth:]  # noqa: RUF071 (these are no file paths)
        node: list[_Item]
        if len(keys) == 1:
            node = [_compact(path, _LEAF), self._values[keys[0]]]
        elif path:
            node = [_compact(path, _EXTENSION), self._child(keys, depth + len(path))]
        else:
            node = [b""] * 17
            for nibble, below in groupby(keys, lambda key: key[depth]):
                node[int(nibble, 16)] = self._child(list(below), depth + 1)
        if len(encoded := rlp.encode(node)) >= _HASH_BYTES or depth == 0:
            self._nodes[keys[0][:depth]] = encoded
        return node

    def _child(self, keys: list[str], depth: int) -> _Item:
        node = self._node(keys, depth)
        encoded = self._nodes.get(keys[0][:depth])
        return node if encoded is None else keccak(encoded)


def _key(index: int) -> str:
    return bytes(rlp.encode(index)).hex()


def _compact(path: str, kind: int) -> bytes:
    return bytes.fromhex(f"{kind + 1}{path}" if len(path) % 2 else f"{kind}0{path}")
