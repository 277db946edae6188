"""Sealed payloads, each under its CID.

Small ones live in the database, where many share one sync to disk. The others, and every upload,
are files in a store: a folder or an S3 bucket.
"""

from piecework.node.blobs.blob_queries import UNREFERENCED_SECS
from piecework.node.blobs.opening import check_blobs, open_blobs
from piecework.node.blobs.service import Blobs, cid_of_file
from piecework.node.blobs.store.base import BlobsUnavailable

__all__ = [
    "UNREFERENCED_SECS",
    "Blobs",
    "BlobsUnavailable",
    "check_blobs",
    "cid_of_file",
    "open_blobs",
]
