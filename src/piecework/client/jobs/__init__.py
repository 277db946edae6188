"""Escrowed jobs: posting an order, waiting for its job, and reading the result."""
