"""A deployed contract, bound to its ABI and to an RPC client."""

from typing import Any

from piecework.chain.abi.calls import Call, functions_of
from piecework.chain.abi.events import events_of
from piecework.chain.errors import DeploymentError
from piecework.chain.rpc.client import Rpc
from piecework.protocol.ids import from_hex, to_hex


class Contract:
    """One deployed contract. A struct is a tuple, and a `bytes32` argument may be a 0x string."""

    def __init__(self, rpc: Rpc, name: str, address: str) -> None:
        self.name = name
        self.address = address
        self._rpc = rpc

    def call(self, function: str, *args: object) -> Call:
        for overload in functions_of(self.name)[function]:
            if len(overload.inputs.names) == len(args):
                return Call(self.address, overload.selector + overload.inputs.encode(args))
        raise TypeError(f"{self.name}.{function} does not take {len(args)} arguments")

    async def read(self, function: str, *args: object, block: int | str = "latest") -> Any:
        request = {"to": self.address, "data": to_hex(self.call(function, *args).data)}
        tag = hex(block) if isinstance(block, int) else block
        result = await self._rpc.call("eth_call", request, tag)
        return self.decode_result(function, from_hex(result))

    def decode_result(self, function: str, data: bytes) -> Any:
        """Return the function's one result, or a tuple of them."""
        try:
            values = functions_of(self.name)[function][0].outputs.decode(data)
        except ValueError:
            raise DeploymentError(
                f"{self.address} does not implement {function} as a {self.name} does: "
                "check that the deployment belongs to this chain."
            ) from None
        return values[0] if len(values) == 1 else values

    @property
    def topics(self) -> list[str]:
        """The first topic of each kind of log that it has."""
        return list(events_of(self.name))

    def topic(self, event: str) -> str:
        """Return the first topic of that event's logs."""
        return {kind.name: topic for topic, kind in events_of(self.name).items()}[event]
