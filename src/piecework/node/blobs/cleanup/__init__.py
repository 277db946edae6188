"""Removes blobs: when their retention ends, or earlier if they are unpaid."""
