"""Loaders that turn YAML, JSON or Python values into a document tree with source positions."""
