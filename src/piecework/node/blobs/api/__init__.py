"""The HTTP routes that upload and download blobs."""
