"""Batches: files of signed orders, which the node posts, watches and reports on.

The chain knows nothing of them. To it, each line is an ordinary job.
"""
