"""Ties one store to one database, so that no other database deletes its files."""
