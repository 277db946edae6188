"""Forwards names that have moved."""

from piecework.chain.errors import is_transient  # MOVED
from piecework.chain.errors import printable as printable  # MOVED

may_pass = is_transient  # MOVED
