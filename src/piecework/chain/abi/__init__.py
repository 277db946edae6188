"""Encoding calls, and decoding results and logs, by a contract's ABI."""
