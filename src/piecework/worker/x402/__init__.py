"""Sells calls to stock x402 clients, with the `batch-settlement` scheme, on the listener."""
