"""Writes what a block explorer needs to verify the contracts' source."""

import json
from collections.abc import Iterable
from pathlib import Path

from piecework.chain.abi.artifacts import bytecode_of, standard_input_of
from piecework.ops.deploy.rollout import MinedStep
from piecework.protocol.ids import checksummed
from piecework.runtime.files import write_atomically

FORMAT = 1


def write_verification(folder: Path, chain_id: int, steps: Iterable[MinedStep]) -> None:
    """Write each contract's standard JSON input, and `contracts.json` with the rest."""
    contracts = {}
    for mined in steps:
        name, code = mined.step.name, mined.step.code
        if not code:
            continue
        sources = standard_input_of(name)
        write_atomically(folder / f"{name}.input.json", json.dumps(sources, indent=2) + "\n")
        contracts[name] = {
            "address": checksummed(mined.address),
            "transaction": mined.receipt.tx_hash,
            "contract_name": f"{name}.vy:{name}",
            "compiler_version": sources["compiler_version"],
            "input": f"{name}.input.json",
            # Explorers want these without 0x.
            "constructor_arguments": code.removeprefix(bytecode_of(name)).hex(),
        }
    index = {"format": FORMAT, "chain_id": chain_id, "contracts": contracts}
    write_atomically(folder / "contracts.json", json.dumps(index, indent=2) + "\n")
