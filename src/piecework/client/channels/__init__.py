"""Calls over payment channels, from the paying side."""
