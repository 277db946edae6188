"""Automations and their runs, as the API serves them."""
