"""Builds the node's parts and hands them to each other. Only `node/app.py` imports this."""
