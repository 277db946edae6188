"""What the client, the worker and the node share about payment channels."""
