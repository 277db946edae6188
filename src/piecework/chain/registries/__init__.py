"""Bindings for piecework's contracts."""
