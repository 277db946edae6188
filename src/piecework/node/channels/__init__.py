"""Payment channels: their index, what the relayer pays for, and the tunnel to workers."""
