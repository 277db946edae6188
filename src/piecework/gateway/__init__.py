"""OpenAI's API on loopback, served by jobs that this machine's wallet seals and pays for."""
