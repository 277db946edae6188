"""What does the work: the built-in embedder, an OpenAI-compatible server, or a function."""
