"""Forwards names that have moved."""

from piecework.chain.registries.state_diff import Expected as Expected  # MOVED
from piecework.chain.registries.state_diff import difference_at as difference_at  # MOVED
from piecework.chain.registries.state_diff import (
    expected_of_automations as expected_of_automations,  # MOVED
)
from piecework.chain.registries.state_diff import sample as sample  # MOVED
