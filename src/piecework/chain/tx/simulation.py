"""Forwards names that have moved."""

from piecework.chain.tx.next_block import NextBlock as NextBlock  # MOVED
from piecework.chain.tx.next_block import bisecting as bisecting  # MOVED
from piecework.chain.tx.next_block import next_block as next_block  # MOVED
