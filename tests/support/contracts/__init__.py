"""Contracts for automations to read and call, compiled on first use and cached on disk."""

import hashlib
import json
import os
from functools import cache
from importlib.metadata import version
from pathlib import Path

from piecework.chain.abi.calls import Call
from piecework.chain.abi.codec import AbiCodec, signature_hash
from piecework.protocol.ids import from_hex, to_hex

FOLDER = Path(__file__).parent
CACHE = FOLDER / "__pycache__"


@cache
def compiled(name):
    """`{"abi", "bytecode"}` of the contract in this folder with that name, or at that path."""
    source = (name if isinstance(name, Path) else FOLDER / f"{name}.vy").read_text("utf-8")
    key = hashlib.sha256((version("vyper") + source).encode()).hexdigest()
    kept = CACHE / f"{key}.json"
    if not kept.exists():
        import vyper

        CACHE.mkdir(exist_ok=True)
        partial = kept.with_suffix(f".{os.getpid()}")
        partial.write_text(
            json.dumps(vyper.compile_code(source, output_formats=["abi", "bytecode"]))
        )
        partial.replace(kept)
    return json.loads(kept.read_text())


class Deployed:
    """One of these contracts on the development chain."""

    def __init__(self, chain, abi, address):
        self.address = address
        self._chain = chain
        self._functions = {entry["name"]: entry for entry in abi if entry["type"] == "function"}

    def call(self, function, *args):
        entry = self._functions[function]
        return Call(
            self.address, signature_hash(entry)[:4] + AbiCodec(entry["inputs"]).encode(args)
        )

    async def send(self, function, *args):
        return await self._chain.curate(self.call(function, *args))

    async def read(self, function, *args):
        request = {"to": self.address, "data": to_hex(self.call(function, *args).data)}
        answer = from_hex(await self._chain.rpc.call("eth_call", request, "latest"))
        values = AbiCodec(self._functions[function]["outputs"]).decode(answer)
        return values[0] if len(values) == 1 else values


async def deploy(chain, name, *args):
    """Deploy from curation's key on a `tests.support.chain.Chain`."""
    abi, bytecode = compiled(name)["abi"], from_hex(compiled(name)["bytecode"])
    inputs = [p for entry in abi if entry["type"] == "constructor" for p in entry["inputs"]]
    receipt = await chain.curate(Call(None, bytecode + AbiCodec(inputs).encode(args)))
    return Deployed(chain, abi, receipt.contract_address)


def counting(counter, **keys):
    """A job file that increments a deployed `Counter`."""
    call = {"to": counter.address, "function": "increment()"}
    return {"duration": "1d", "reward": "0.01", "calls": [call]} | keys
