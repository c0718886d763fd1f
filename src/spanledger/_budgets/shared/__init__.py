"""Budget counters that processes share, through Redis or a SQLite file."""

SQLITE = "sqlite:///"
"""What stands before the path in the URL of a file."""
