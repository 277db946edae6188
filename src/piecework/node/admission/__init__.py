"""Validates operations, and admits those that are funded. It runs in every process."""
