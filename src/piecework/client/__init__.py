"""The SDK that orders jobs. Its public names are exported by `piecework` itself."""
