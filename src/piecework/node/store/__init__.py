"""The node's database. All SQL lives in this package, as plain functions of a connection."""
