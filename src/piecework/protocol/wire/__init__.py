"""The bodies of the node's HTTP API, shared by the node, the client and the worker."""
