"""Gasless relaying: takes admitted operations from the outbox to mined transactions."""
