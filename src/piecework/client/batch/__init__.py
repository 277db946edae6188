"""Batch files: one job for each line, paid for once however often the run is repeated."""
