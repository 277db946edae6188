"""The keys that open orders are sealed to, and their release to the claimant."""
