"""What all of the node's routes share: requests, responses and the server."""
