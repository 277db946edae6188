"""Wallet keys: keystores, and the development keys that are rejected on public chains."""
