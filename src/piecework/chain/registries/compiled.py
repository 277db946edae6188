"""Forwards names that have moved."""

from piecework.chain.abi.artifacts import error_name as error_name  # MOVED
from piecework.chain.abi.artifacts import revert_reason as revert_reason  # MOVED
