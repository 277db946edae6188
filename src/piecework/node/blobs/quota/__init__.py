"""Storage quotas: the limits, and their enforcement."""
