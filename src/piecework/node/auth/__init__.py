"""Wallet logins and their sessions."""
