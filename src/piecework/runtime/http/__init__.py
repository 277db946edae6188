"""The HTTP server that the node, the gateway and the metrics port run on."""
