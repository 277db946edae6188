"""What every long-running part needs: retries, limits, settings, saved state, logs and HTTP."""
