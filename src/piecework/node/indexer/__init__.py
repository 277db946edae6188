"""Applies the contracts' events to the database, and rolls them back after a reorg."""
