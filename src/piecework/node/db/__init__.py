"""The node's database: SQLite or PostgreSQL, and its migrations."""
