"""No entry point's gas changes unnoticed."""

import json

import pytest

from tests.contracts.evm import artifact
from tests.contracts.gas_snapshot import REGISTRIES, SNAPSHOT, measure

REWRITE = "If that is meant, run `python -m tests.contracts.gas_snapshot` and commit the result."


def committed():
    return json.loads(SNAPSHOT.read_text(encoding="utf-8"))


@pytest.mark.parametrize("registry", REGISTRIES)
def test_the_snapshot_has_every_entry_point_that_changes_state(registry):
    changing = {
        entry["name"]
        for entry in artifact(registry)["abi"]
        if entry["type"] == "function" and entry["stateMutability"] not in ("view", "pure")
    }
    assert {label.partition(":")[0] for label in committed()[registry]} == changing


def test_every_entry_point_costs_exactly_what_the_snapshot_says():
    """A fall must be recorded too, or it would hide a later rise."""
    assert measure() == committed(), f"Gas has changed. {REWRITE}"
