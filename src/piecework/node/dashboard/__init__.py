"""The pages at `/`: what the chain shows, rendered on the server."""
