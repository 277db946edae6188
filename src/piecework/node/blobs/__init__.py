"""Sealed payloads, each stored under its CID.

Small ones live in the database, where many share one fsync. The others, and every upload, are
files in a store. From the top down:

    api/          the upload and download routes
    service.py    `Blobs`, which the rest of the node uses (opening.py builds it)
    quota/        who may store how much
    cleanup/      retention, and the eviction of unpaid blobs
    pairing/      ties one store to one database
    store/        a folder or an S3 bucket
    blob_queries.py, usage.py, tables.py    the records
"""
