"""A JSON-RPC client for any EVM chain, with failover between endpoints."""
