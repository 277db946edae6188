"""Sending transactions: nonces, fees, replacement and the journal."""
