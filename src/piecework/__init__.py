"""Paid jobs on any EVM chain."""
