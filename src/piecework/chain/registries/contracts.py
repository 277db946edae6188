"""Calls to our contracts, and their logs, by the names in their ABIs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from piecework.chain.abi.codec import Codec
from piecework.chain.deployment import Deployment, DeploymentError
from piecework.chain.registries.compiled import AbiEntry, abi_of, bytecode_of, signature_hash
from piecework.chain.registries.compiled import error_name as error_name
from piecework.chain.rpc.client import Rpc, RpcError
from piecework.chain.rpc.clock import time_override
from piecework.protocol.ids import from_hex, to_hex
from piecework.runtime.tasks import all_of

Log = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Call:
    to: str | None
    """None creates a contract."""
    data: bytes
    value: int = 0

    def as_request(self, sender: str) -> dict[str, str]:
        request = {"from": sender, "data": to_hex(self.data), "value": hex(self.value)}
        return request if self.to is None else {**request, "to": self.to}


@dataclass(slots=True)  # A frozen one takes four times as long to make.
class Event:
    name: str
    args: dict[str, Any]
    address: str
    block: int
    block_hash: str
    log_index: int
    tx_hash: str
    timestamp: int
    """The block's time. The follower always fills it in; a bare log may leave it 0."""


class Contract:
    """One deployed contract. A struct is a tuple, and a `bytes32` argument may be a 0x string."""

    def __init__(self, rpc: Rpc, name: str, address: str) -> None:
        self.name = name
        self.address = address
        self._rpc = rpc

    def call(self, function: str, *args: object) -> Call:
        for overload in _functions(self.name)[function]:
            if len(overload.inputs.names) == len(args):
                return Call(self.address, overload.selector + overload.inputs.encode(args))
        raise TypeError(f"{self.name}.{function} does not take {len(args)} arguments")

    async def read(self, function: str, *args: object, block: int | str = "latest") -> Any:
        request = {"to": self.address, "data": to_hex(self.call(function, *args).data)}
        tag = hex(block) if isinstance(block, int) else block
        result = await self._rpc.call("eth_call", request, tag)
        return self.decode_result(function, from_hex(result))

    def decode_result(self, function: str, data: bytes) -> Any:
        """The function's one result, or a tuple of them."""
        try:
            values = _functions(self.name)[function][0].outputs.decode(data)
        except ValueError:
            raise DeploymentError(
                f"{self.address} does not answer {function} as a {self.name} does: "
                "check that the deployment belongs to this chain."
            ) from None
        return values[0] if len(values) == 1 else values

    @property
    def topics(self) -> list[str]:
        """The first topic of each kind of log that it has."""
        return list(_events(self.name))

    def topic(self, event: str) -> str:
        """The first topic of that event's logs."""
        return {kind.name: topic for topic, kind in _events(self.name).items()}[event]


class Contracts:
    def __init__(self, rpc: Rpc, deployment: Deployment) -> None:
        addresses = deployment.contracts
        self.job_registry = Contract(rpc, "JobRegistry", addresses.job_registry)
        self.provider_registry = Contract(rpc, "ProviderRegistry", addresses.provider_registry)
        self.ask_registry = Contract(rpc, "AskRegistry", addresses.ask_registry)
        # The development token has USDC's interface.
        self.usdc = Contract(rpc, "DevToken", addresses.usdc)
        self.registries = [self.job_registry, self.provider_registry, self.ask_registry]
        self._automations = None
        if addresses.automation_registry is not None:
            self._automations = Contract(rpc, "AutomationRegistry", addresses.automation_registry)
            self.registries.append(self._automations)
        self._names = {each.address: each.name for each in (*self.registries, self.usdc)}
        self._rpc = rpc
        self._chain_id = deployment.chain_id

    @property
    def has_automations(self) -> bool:
        return self._automations is not None

    @property
    def automation_registry(self) -> Contract:
        if self._automations is None:
            raise DeploymentError(
                "This deployment has no automation_registry. Use one that has, such as that of "
                "`piecework dev` in a new folder."
            )
        return self._automations

    def decode(self, log: Log) -> Event | None:
        """The event in a raw log, or None if it is not one of these contracts' events."""
        address, topics = log["address"].lower(), log["topics"]
        if address not in self._names or not topics:
            return None
        kind = _events(self._names[address]).get(topics[0].lower())
        if kind is None:
            return None
        block, log_index = int(log["blockNumber"], 16), int(log["logIndex"], 16)
        block_hash, tx_hash = log["blockHash"], log["transactionHash"]
        timestamp = int(log.get("blockTimestamp") or "0", 16)
        args = kind.arguments(log)
        return Event(kind.name, args, address, block, block_hash, log_index, tx_hash, timestamp)

    async def verify(self) -> None:
        """Refuse an endpoint that serves another chain, or one without the registries."""
        chain_id = int(await self._rpc.call("eth_chainId"), 16)
        if chain_id != self._chain_id:
            raise DeploymentError(
                f"The RPC endpoint serves chain {chain_id}, and the deployment is on chain "
                f"{self._chain_id}: use an endpoint for that chain."
            )
        codes = await all_of(
            self._rpc.call("eth_getCode", each.address, "latest") for each in self.registries
        )
        for registry, code in zip(self.registries, codes, strict=True):
            if code == "0x":
                raise DeploymentError(
                    f"There is no {registry.name} at {registry.address} on chain {chain_id}. The "
                    "deployment is out of date, or the endpoint has not caught up with the chain."
                )


def creation(contract: str, *args: object) -> Call:
    """The call that deploys `contract` with these constructor arguments."""
    inputs = [p for e in abi_of(contract) if e["type"] == "constructor" for p in e["inputs"]]
    return Call(None, bytecode_of(contract) + Codec(inputs).encode(args))


async def simulate(rpc: Rpc, call: Call, sender: str, gas: int | None = None) -> bytes:
    """What `call` would return in the next block. Raises Reverted."""
    request = call.as_request(sender) | ({} if gas is None else {"gas": hex(gas)})
    return from_hex(await in_next_block(rpc, "eth_call", request))


async def in_next_block(
    rpc: Rpc, method: str, request: Mapping[str, str], *overrides: object
) -> str:
    """Run `request` in the pending block, since an idle chain's latest may be hours old."""
    in_pending = overrides
    if method == "eth_call" and not overrides and (time := time_override(rpc)):
        in_pending = ({}, {"time": hex(time)})
    try:
        return str(await rpc.call(method, request, "pending", *in_pending))
    except RpcError as error:
        if error.code != -32602 and "pending" not in error.message.lower():
            raise
    return str(await rpc.call(method, request, "latest", *overrides))


class _Function:
    def __init__(self, entry: AbiEntry) -> None:
        self.selector = signature_hash(entry)[:4]
        self.inputs = Codec(entry["inputs"])
        self.outputs = Codec(entry["outputs"])


class _EventKind:
    def __init__(self, entry: AbiEntry) -> None:
        self.name: str = entry["name"]
        indexed = [each for each in entry["inputs"] if each["indexed"]]
        others = [each for each in entry["inputs"] if not each["indexed"]]
        self._codec = Codec(indexed + others, topics=len(indexed))

    def arguments(self, log: Log) -> dict[str, Any]:
        words = "".join([part[2:] for part in (*log["topics"][1:], log["data"])])
        return dict(zip(self._codec.names, self._codec.decode(bytes.fromhex(words)), strict=True))


@cache
def _functions(contract: str) -> dict[str, list[_Function]]:
    functions: dict[str, list[_Function]] = {}
    for entry in abi_of(contract):
        if entry["type"] == "function":
            functions.setdefault(entry["name"], []).append(_Function(entry))
    return functions


@cache
def _events(contract: str) -> dict[str, _EventKind]:
    entries = (entry for entry in abi_of(contract) if entry["type"] == "event")
    return {to_hex(signature_hash(entry)): _EventKind(entry) for entry in entries}
